"""Rules for ops on images: convolutions, pools, batch normalisation and resizing."""

from functools import partial
from typing import NamedTuple

from forerun.costs.grappler.counting import Count, Rule, Shapes
from forerun.graph.tensor import TensorSpec


class _Image(NamedTuple):
    batch: int
    height: int
    width: int
    channels: int

    @property
    def pixels(self) -> int:
        return self.batch * self.height * self.width


class _Sweep(NamedTuple):
    """A window moved over an image."""

    area: int
    positions: int
    """In one image."""
    overlaps: bool
    rows_read: int


def _in_nhwc(shapes: Shapes, values: tuple[int, ...]) -> _Image:
    first, second, third, fourth = values
    if shapes.op.attribute("data_format") == "NCHW":
        return _Image(first, third, fourth, second)
    return _Image(first, second, third, fourth)


def _image(shapes: Shapes, spec: TensorSpec) -> _Image:
    return _in_nhwc(shapes, shapes.dims(spec, 4))


def _per_axis(shapes: Shapes, attribute: str) -> _Image:
    return _in_nhwc(shapes, tuple(shapes.op.attribute(attribute) or (1, 1, 1, 1)))


def _sweep(shapes: Shapes, image: _Image, height: int, width: int) -> _Sweep:
    """Positions follow from padding and strides alone: Grappler overlooks dilation and explicit padding."""
    strides = _per_axis(shapes, "strides")

    def stops(extent: int, window: int, stride: int) -> int:
        if shapes.op.attribute("padding") == "VALID":
            # Negative if 1 stands for an unknown extent. In Grappler two such signs cancel.
            return abs(extent - window + stride) // stride
        return -(-extent // stride)

    rows = stops(image.height, height, strides.height)
    return _Sweep(
        area=height * width,
        positions=rows * stops(image.width, width, strides.width),
        overlaps=height > strides.height or width > strides.width,
        rows_read=height * rows if height < strides.height else image.height,
    )


def _pool_sweep(shapes: Shapes, image: _Image) -> _Sweep:
    window = _per_axis(shapes, "ksize")
    return _sweep(shapes, image, window.height, window.width)


def _convolution(shapes: Shapes, *, depthwise: bool, gradient: str) -> Count:
    """A gradient costs what the forward pass does."""
    if not gradient and any(0 in spec.dims for spec in shapes.inputs):
        shapes.unknown = True
        return Count(0, 0, failure="an input is empty")
    image = _image(shapes, shapes.outputs[0] if gradient == "BackpropInput" else shapes.inputs[0])
    kernel = shapes.outputs[0] if gradient == "BackpropFilter" else shapes.inputs[1]
    height, width, depth, filters = shapes.dims(kernel, 4)
    if 1 in (depth, image.channels):
        depth = max(depth, image.channels)
    elif depthwise:
        depth = image.channels
    sweep = _sweep(shapes, image, height, width)
    return shapes.moving_all(2 * image.batch * sweep.positions * sweep.area * depth * filters)


def _pool(shapes: Shapes, *, average: bool) -> Count:
    """Rows that the window steps over are not read."""
    image = _image(shapes, shapes.inputs[0])
    sweep = _pool_sweep(shapes, image)
    each = sweep.area if average else max(1, sweep.area - 1)
    read = image.batch * sweep.rows_read * image.width * image.channels
    moved = shapes.bytes_of(read, shapes.inputs[0]) + shapes.size(*shapes.outputs)
    return Count(image.batch * sweep.positions * image.channels * each, moved)


def _max_pool_gradient(shapes: Shapes) -> Count:
    forward, _, gradient = shapes.inputs[:3]
    image = _image(shapes, forward)
    sweep = _pool_sweep(shapes, image)
    each_plane = sweep.positions * (sweep.area - 1) + image.height * image.width * (1 + sweep.overlaps)
    return Count(image.batch * image.channels * each_plane, shapes.size(forward, forward, gradient))


def _average_pool_gradient(shapes: Shapes) -> Count:
    image = _image(shapes, shapes.outputs[0])
    sweep = _pool_sweep(shapes, image)
    each_plane = image.height * image.width + sweep.positions * (1 + sweep.area * sweep.overlaps)
    return shapes.moving_all(image.batch * image.channels * each_plane)


def _batch_norm(shapes: Shapes) -> Count:
    image = _image(shapes, shapes.inputs[0])
    data, scale = shapes.size(shapes.inputs[0]), shapes.size(shapes.inputs[1])
    if shapes.op.attribute("is_training", True):
        return Count(image.channels * (4 * image.pixels + 11), 3 * data + 6 * scale)
    return Count(2 * image.pixels * image.channels, 2 * data + 4 * scale)


def _batch_norm_gradient(shapes: Shapes) -> Count:
    image = _image(shapes, shapes.inputs[1])
    return Count(image.channels * (11 * image.pixels + 10), 4 * shapes.size(*shapes.inputs[1:3]))


def _resize_bilinear(shapes: Shapes) -> Count:
    _, height, width, _ = shapes.dims(shapes.outputs[0], 4)
    each_line = 12 if shapes.op.attribute("half_pixel_centers") else 10
    return shapes.moving_all(9 * shapes.count(shapes.outputs[0]) + each_line * (height + width))


def _crop_and_resize(shapes: Shapes) -> Count:
    """Scales for each box, then coordinates for each row and point, then the values."""
    boxes, height, width, _ = shapes.dims(shapes.outputs[0], 4)
    rows, points, values = boxes * height, boxes * height * width, shapes.count(shapes.outputs[0])
    if shapes.op.attribute("method") == "nearest":
        return shapes.moving_all(28 * boxes + 4 * rows + 6 * points + values)
    return shapes.moving_all(28 * boxes + 7 * rows + 7 * points + 13 * values)


WINDOW_RULES: dict[str, Rule] = {
    **{
        forward + gradient: partial(_convolution, depthwise=forward != "Conv2D", gradient=gradient)
        for forward in ("Conv2D", "DepthwiseConv2dNative")
        for gradient in ("", "BackpropInput", "BackpropFilter")
    },
    "MaxPool": partial(_pool, average=False),
    "AvgPool": partial(_pool, average=True),
    "MaxPoolGrad": _max_pool_gradient,
    "AvgPoolGrad": _average_pool_gradient,
    "FusedBatchNorm": _batch_norm,
    "FusedBatchNormGrad": _batch_norm_gradient,
    "ResizeBilinear": _resize_bilinear,
    "CropAndResize": _crop_and_resize,
}
