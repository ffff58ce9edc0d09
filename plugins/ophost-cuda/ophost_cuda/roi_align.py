"""ROIAlign with channels last, so that a warp reads, or adds to, neighbouring words."""

import math
from typing import Any

from numba import cuda

from ophost import Array, Call
from ophost_cuda.launching import launch
from ophost_cuda.translation import on_gpu
from ophost_ops.common import bilinear
from ophost_ops.vision.sampling import roi_align, taps
from ophost_ops.vision.sampling.region_op import stray_region

_SHARE = 4  # channels for each thread, which works out a sample's place once for them all

is_usable, corners = on_gpu(taps.is_usable), on_gpu(taps.corners)
bin_samples, sample_position = on_gpu(roi_align.bin_samples), on_gpu(roi_align.sample_position)
neighbours = on_gpu(bilinear.roi_align_neighbours)


@cuda.jit(device=True)
def _samples(
    rois: Array, region: int, axis: int, index: int, bins: int, extent: int, rule: Any
) -> Any:
    first, last = corners(rois, region, axis)
    scale, ratio, aligned = rule
    return bin_samples(first, last, scale, index, bins, extent, ratio, aligned)


@cuda.jit
def _pool(maps: Array, rois: Array, rule: Any, cells: int, bins: Array) -> None:
    """From `maps` (image, y, x, channel) to `bins` (region, down, across, channel)."""
    images, height, width, _ = maps.shape
    regions, down, across, channels = bins.shape
    lanes = (channels + _SHARE - 1) // _SHARE
    sums = cuda.local.array(_SHARE, maps.dtype)
    for index in range(cuda.grid(1), regions * down * across * lanes, cuda.gridsize(1)):
        rest, lane = divmod(index, lanes)
        region, cell = divmod(rest, down * across)
        row, column = divmod(cell, across)
        first = cell if cells > 1 else 0
        for k in range(_SHARE):
            sums[k] = 0
        if is_usable(rois, region, images):
            image = int(rois[region, 0])
            ys = _samples(rois, region, 0, row, down, height, rule)
            xs = _samples(rois, region, 1, column, across, width, rule)
            for i in range(ys.length):
                y = neighbours(sample_position(ys, i), height)
                for j in range(xs.length if y.inside else 0):
                    x = neighbours(sample_position(xs, j), width)
                    if not x.inside:
                        continue
                    upper, lower = y.low_weight * ys.share, y.high_weight * ys.share
                    left, right = x.low_weight * xs.share, x.high_weight * xs.share
                    for k in range(_SHARE):
                        if lane + k * lanes < channels:
                            c = (lane + k * lanes) * cells + first
                            sums[k] += upper * (
                                left * maps[image, y.low, x.low, c]
                                + right * maps[image, y.low, x.high, c]
                            ) + lower * (
                                left * maps[image, y.high, x.low, c]
                                + right * maps[image, y.high, x.high, c]
                            )
        for k in range(_SHARE):
            if lane + k * lanes < channels:
                bins[region, row, column, lane + k * lanes] = sums[k]


@cuda.jit
def _spread(bins: Array, rois: Array, rule: Any, cells: int, maps: Array) -> None:
    """The transpose of `_pool`, added to `maps`. Regions overlap, so it needs atomics."""
    images, height, width, _ = maps.shape
    regions, down, across, channels = bins.shape
    lanes = (channels + _SHARE - 1) // _SHARE
    for index in range(cuda.grid(1), regions * down * across * lanes, cuda.gridsize(1)):
        rest, lane = divmod(index, lanes)
        region, cell = divmod(rest, down * across)
        if not is_usable(rois, region, images):
            continue
        row, column = divmod(cell, across)
        image, first = int(rois[region, 0]), cell if cells > 1 else 0
        ys = _samples(rois, region, 0, row, down, height, rule)
        xs = _samples(rois, region, 1, column, across, width, rule)
        for i in range(ys.length):
            y = neighbours(sample_position(ys, i), height)
            for j in range(xs.length if y.inside else 0):
                x = neighbours(sample_position(xs, j), width)
                for channel in range(lane, channels if x.inside else 0, lanes):
                    grad = bins[region, row, column, channel] * ys.share * xs.share
                    upper, lower = grad * y.low_weight, grad * y.high_weight
                    c = channel * cells + first
                    cuda.atomic.add(maps, (image, y.low, x.low, c), upper * x.low_weight)
                    cuda.atomic.add(maps, (image, y.low, x.high, c), upper * x.high_weight)
                    cuda.atomic.add(maps, (image, y.high, x.low, c), lower * x.low_weight)
                    cuda.atomic.add(maps, (image, y.high, x.high, c), lower * x.high_weight)


def _channels_last(array: Array, call: Call) -> Any:
    return call.xp.ascontiguousarray(array.transpose(0, 2, 3, 1))


class GpuROIAlign(roi_align.ROIAlign):
    def forward(self, data: Array, rois: Array, *, call: Call) -> Array:  # type: ignore[override]
        out = call.output()
        if not data.size or not out.size:
            out.fill(0)
            return out
        bins = call.scratch(out.transpose(0, 2, 3, 1).shape, out.dtype)
        self._run(_pool, _channels_last(data, call), rois, bins, bins.shape)
        out[...] = bins.transpose(0, 3, 1, 2)
        # Last, as reading the answer waits for the GPU. The kernel skips such a region.
        is_stray = rois[:, 0] >= len(data)
        if is_stray.any():
            region = int(is_stray.argmax())
            raise stray_region(region, float(rois[region, 0]), len(data))
        return out

    def backward(self, grad: Array, rois: Array, *, call: Call) -> Any:
        d_data = call.gradient()
        maps = call.xp.zeros(d_data.transpose(0, 2, 3, 1).shape, d_data.dtype)
        if maps.size:
            bins = _channels_last(grad, call)
            self._run(_spread, bins, rois, maps, bins.shape)
        d_data[...] = maps.transpose(0, 3, 1, 2)
        return d_data, None

    def _run(self, kernel: Any, source: Array, rois: Array, target: Array, bins: Any) -> None:
        rule = source.dtype.type(self.spatial_scale), self.sample_ratio, self.aligned
        cells, count = (
            math.prod(self.pooled_size) if self.position_sensitive else 1,
            math.prod(bins[:3]),
        )
        rois = rois.astype(source.dtype, copy=False)
        launch(kernel, count * -(-bins[3] // _SHARE), source, rois, rule, cells, target)
