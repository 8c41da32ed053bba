"""What surrounds a network in its ONNX export: from an image of any size to named detections."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from orthokeep.errors import InputError
from orthokeep.vision.data.scaling import PADDING
from orthokeep.vision.models.cells import STRIDES
from orthokeep.vision.models.onnx.graphs import PILLOW, PLANES, floats, resized, wrapped
from orthokeep.vision.models.onnx.preparation import Preparation

if TYPE_CHECKING:
    from onnx import ModelProto


def around_a_detector(
    network: "ModelProto", image_size: int, ranking: str, classes: Sequence[str]
) -> "ModelProto":
    """`ranking` gives `ranked_corners`, `ranked_classes`, `ordered` scores, and which `passes`."""
    before = f"""{PLANES}
        longest = ReduceMax(size)
        wanted = Constant<value=double {{{image_size}}}>()
        enlarged = Mul(size, wanted)
        exact = Div(enlarged, longest)
        rounded = Round(exact)
        least = Constant<value=double {{1}}>()
        fitted = Max(rounded, least)
        {resized("bilinear")}
        stride = Constant<value_int={STRIDES[-1]}>()
        negated = Neg(scaled)
        margins = Mod(negated, stride)
        none = Constant<value_ints=[0, 0, 0, 0, 0, 0]>()
        pads = Concat<axis=0>(none, margins)
        grey = Constant<value_float={PADDING / 255}>()
        pixels = Pad(resized, pads, grey)
    """
    after = """
        x_axis = Constant<value_ints=[1]>()
        xyxy = Constant<value_ints=[1, 0, 1, 0]>()
        ratio = Div(size, fitted)
        factors = Gather(ratio, xyxy)
        limits = Gather(size, xyxy)
        exact_corners = Cast<to=11>(ranked_corners)
        original = Mul(exact_corners, factors)
        origin = Constant<value=double {0}>()
        inside = Max(original, origin)
        clipped = Min(inside, limits)
        all_boxes = Cast<to=1>(clipped)
        lows, highs = Split<axis=1, num_outputs=2>(all_boxes)
        x_and_y = Greater(highs, lows)
        has_width, has_height = Split<axis=1, num_outputs=2>(x_and_y)
        both = And(has_width, has_height)
        has_area = Squeeze(both, x_axis)
        shown = And(passes, has_area)

        boxes = Compress<axis=0>(all_boxes, shown)
        scores = Compress<axis=0>(ordered, shown)
        classes = Compress<axis=0>(ranked_classes, shown)
    """
    return wrapped(network, before, ranking + after, "float[objects, 4] boxes, ", classes)


def around_a_classifier(
    network: "ModelProto",
    preprocessing: Preparation,
    classes: Sequence[str],
    thresholds: Sequence[float],
    *,
    first: str = "",
) -> "ModelProto":
    """As timm does: scale the shorter side, and cut out the middle.

    `first` gives the `probabilities`, if the network does not.
    """
    _, height, width = preprocessing.input_size
    scaled = [int(side / preprocessing.crop_pct) for side in (height, width)]
    mode = preprocessing.crop_mode
    if preprocessing.interpolation not in PILLOW or mode == "border" or height != width:
        raise InputError("ONNX cannot prepare images as this model needs them; export with --fixed")
    reference = "ReduceMin(size)" if mode == "center" else "Identity(size)"
    before = f"""{PLANES}
        reference = {reference}
        wanted = Constant<value=double[2] {{{scaled[0]}, {scaled[1]}}}>()
        enlarged = Mul(size, wanted)
        exact = Div(enlarged, reference)
        fitted = Floor(exact)
        {resized(preprocessing.interpolation)}
        crop = Constant<value=double[2] {{{height}, {width}}}>()
        spare = Sub(fitted, crop)
        two = Constant<value=double {{2}}>()
        half = Div(spare, two)
        corner = Round(half)
        far_corner = Add(corner, crop)
        starts = Cast<to=7>(corner)
        ends = Cast<to=7>(far_corner)
        axes = Constant<value_ints=[2, 3]>()
        pixels = Slice(resized, starts, ends, axes)
    """
    after = f"""{first}
        second = Constant<value_ints=[1]>()
        best_score = ReduceMax<keepdims=0>(probabilities, second)
        best = ArgMax<axis=1, keepdims=0>(probabilities)
        thresholds = Constant<value_floats={floats(thresholds)}>()
        own_threshold = Gather(thresholds, best)
        passes = GreaterOrEqual(best_score, own_threshold)
        scores = Compress<axis=0>(best_score, passes)
        classes = Compress<axis=0>(best, passes)
    """
    return wrapped(network, before, after, "", classes)
