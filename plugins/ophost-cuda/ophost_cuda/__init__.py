"""NVIDIA GPUs as `ophost.gpu()`. Neither CuPy nor numba is imported until one is used."""

from ophost import FLOATS, Device, Kernel, hookimpl

OPHOST_API = 1

_TARGETS = {
    "BatchNorm": "batch_norm:GpuBatchNorm",
    "Convolution": "convolution:GpuConvolution",
    "FullyConnected": "convolution:GpuFullyConnected",
    "Pooling": "pooling:GpuPooling",
    "_contrib_DeformableConvolution": "deformable:GpuDeformableConvolution",
    "_contrib_ModulatedDeformableConvolution": "deformable:GpuModulatedDeformableConvolution",
    "_contrib_ROIAlign": "roi_align:GpuROIAlign",
    "_contrib_box_iou": "boxes:GpuBoxIou",
    "_contrib_box_nms": "boxes:GpuBoxNms",
    "col2im": "columns:GpuCol2im",
    "im2col": "columns:GpuIm2col",
}


@hookimpl
def ophost_devices() -> list[Device]:
    return [Device("gpu", "ophost_cuda.device:CudaDevice")]


@hookimpl
def ophost_kernels() -> list[Kernel]:
    return [
        Kernel(name, f"ophost_cuda.{target}", device="gpu", dtypes=FLOATS)
        for name, target in _TARGETS.items()
    ]
