"""Time NMS, ROIAlign and deformable convolution on a GPU, beside torchvision's CUDA kernels."""

import statistics
import time

import torch
import torchvision.ops as vision

import ophost
from ophost import autograd, nd


def milliseconds(function):
    """The median of 50 calls, each waited for. The first few compile and are left out."""
    times = []
    for _ in range(55):
        torch.cuda.synchronize()
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()  # the whole device, so CuPy's work too
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[5:])


def boxes(count, side):
    corners = torch.rand(count, 2, device="cuda") * side * 0.75
    return torch.cat([corners, corners + 16 + torch.rand_like(corners) * side * 0.2], 1)


def own_copy(tensor):
    return nd.from_dlpack(tensor.detach()).copy()


def both_passes(name, ours, theirs, tensors):
    """Rows for forward, and for forward with the gradients of all the tensors."""
    arrays = [own_copy(tensor) for tensor in tensors]
    yield name, lambda: ours(*arrays), lambda: theirs(*tensors)
    variables = [tensor.clone().requires_grad_() for tensor in tensors]
    head = torch.ones_like(theirs(*tensors))
    own_head = own_copy(head)
    for array in arrays:
        array.attach_grad()

    def train():
        with autograd.record():
            output = ours(*arrays)
        output.backward(own_head)

    yield (
        f"{name}, training",
        train,
        lambda: torch.autograd.grad(theirs(*variables), variables, head),
    )


def rows():
    corners, scores = boxes(6000, 800), torch.rand(6000, device="cuda")
    table = own_copy(torch.cat([scores[:, None], corners], 1))
    yield (
        "NMS, 6000 boxes",
        lambda: nd.contrib.box_nms(table, overlap_thresh=0.7, coord_start=1, score_index=0),
        lambda: vision.nms(corners, scores, 0.7),
    )
    rois = torch.cat([torch.zeros(1000, 1, device="cuda"), boxes(1000, 800)], 1)
    regions, pooling = own_copy(rois), {"pooled_size": (7, 7), "spatial_scale": 1 / 16}
    yield from both_passes(
        "ROIAlign, 1000 regions of 256 x 50 x 50",
        lambda x: nd.contrib.ROIAlign(x, regions, sample_ratio=2, **pooling),
        lambda x: vision.roi_align(x, rois, 7, 1 / 16, 2),
        [torch.randn(1, 256, 50, 50, device="cuda")],
    )
    window = {"kernel": (3, 3), "pad": (1, 1), "num_filter": 256, "no_bias": True}
    shapes = [(2, 256, 50, 76), (2, 18, 50, 76), (256, 256, 3, 3)]
    yield from both_passes(
        "DeformableConvolution, 2 x 256 x 50 x 76",
        lambda *inputs: nd.contrib.DeformableConvolution(*inputs, **window),
        lambda *inputs: vision.deform_conv2d(*inputs, padding=1),
        [torch.randn(shape, device="cuda") for shape in shapes],
    )


def main():
    nd.zeros(1, ophost.gpu())  # fails, with the reason, if there is no GPU
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, float32\n")
    print("| Call | ophost, ms | torchvision, ms | Speed-up |\n|---|---|---|---|")
    for name, *functions in rows():
        ours, theirs = map(milliseconds, functions)
        print(f"| {name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    main()
