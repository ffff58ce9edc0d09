"""Whole networks as symbols. `mx` is either ophost or MXNet."""


def _convolved(mx, data, name, filters, size, stride, groups=1):
    data = mx.sym.Convolution(
        data,
        num_filter=filters,
        kernel=(size, size),
        stride=(stride, stride),
        pad=(size // 2, size // 2),
        num_group=groups,
        no_bias=True,
        name=name,
    )
    return mx.sym.BatchNorm(data, fix_gamma=False, eps=1e-5, name=f"{name}_bn")


def _relu(mx, data, name):
    return mx.sym.Activation(data, act_type="relu", name=f"{name}_relu")


def _head(mx, net, classes):
    net = mx.sym.Pooling(net, pool_type="avg", global_pool=True, kernel=(7, 7), name="pool")
    return mx.sym.FullyConnected(net, num_hidden=classes, name="fc") if classes else net


def resnet18(mx, classes=1000):
    """ResNet-18 (He et al., 2015), from the images `data` to the classes' scores, if it has any."""

    def block(data, name, filters, stride):
        branch = _convolved(mx, data, f"{name}_conv1", filters, 3, stride)
        branch = _convolved(mx, _relu(mx, branch, f"{name}_conv1"), f"{name}_conv2", filters, 3, 1)
        if stride > 1:
            data = _convolved(mx, data, f"{name}_shortcut", filters, 1, stride)
        return _relu(mx, mx.sym.elemwise_add(branch, data, name=f"{name}_add"), name)

    net = _relu(mx, _convolved(mx, mx.sym.Variable("data"), "stem", 64, 7, 2), "stem")
    net = mx.sym.Pooling(
        net, pool_type="max", kernel=(3, 3), stride=(2, 2), pad=(1, 1), name="stem_pool"
    )
    for stage, filters in enumerate((64, 128, 256, 512), 1):
        net = block(net, f"stage{stage}a", filters, 1 if stage == 1 else 2)
        net = block(net, f"stage{stage}b", filters, 1)
    return _head(mx, net, classes)


def mobilenet(mx, classes=1000):
    """MobileNet v1 (Howard et al., 2017), likewise."""
    net, channels = _relu(mx, _convolved(mx, mx.sym.Variable("data"), "stem", 32, 3, 2), "stem"), 32
    for number, filters in enumerate((64, 128, 128, 256, 256, *[512] * 6, 1024, 1024)):
        stride, name = 2 if number and filters > channels else 1, f"block{number}"
        net = _convolved(mx, net, f"{name}_depthwise", channels, 3, stride, groups=channels)
        net = _convolved(mx, _relu(mx, net, f"{name}_depthwise"), name, filters, 1, 1)
        net, channels = _relu(mx, net, name), filters
    return _head(mx, net, classes)
