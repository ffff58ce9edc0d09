"""Whole networks as symbols. `mx` is either ophost or MXNet."""


def resnet18(mx, classes=1000):
    """ResNet-18 (He et al., 2015), from the images `data` to the classes' scores."""

    def convolved(data, name, filters, size, stride):
        data = mx.sym.Convolution(
            data,
            num_filter=filters,
            kernel=(size, size),
            stride=(stride, stride),
            pad=(size // 2, size // 2),
            no_bias=True,
            name=name,
        )
        return mx.sym.BatchNorm(data, fix_gamma=False, eps=1e-5, name=f"{name}_bn")

    def relu(data, name):
        return mx.sym.Activation(data, act_type="relu", name=f"{name}_relu")

    def block(data, name, filters, stride):
        branch = relu(convolved(data, f"{name}_conv1", filters, 3, stride), f"{name}_conv1")
        branch = convolved(branch, f"{name}_conv2", filters, 3, 1)
        shortcut = data if stride == 1 else convolved(data, f"{name}_shortcut", filters, 1, stride)
        return relu(mx.sym.elemwise_add(branch, shortcut, name=f"{name}_add"), name)

    net = relu(convolved(mx.sym.Variable("data"), "stem", 64, 7, 2), "stem")
    net = mx.sym.Pooling(
        net, pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1), name="stem_pool"
    )
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        net = block(net, f"stage{stage}a", filters, 1 if stage == 1 else 2)
        net = block(net, f"stage{stage}b", filters, 1)
    net = mx.sym.Pooling(net, pool_type="avg", global_pool=True, kernel=(7, 7), name="pool")
    return mx.sym.FullyConnected(net, num_hidden=classes, name="fc")
