"""What an exported graph does before and after its network, in ONNX's own text syntax."""

from collections.abc import Sequence

import onnx
from onnx import ModelProto, TensorProto

from orthokeep.errors import InputError
from orthokeep.vision.families.classifier.classifier import Preparation
from orthokeep.vision.families.detector.detector import MOST_DETECTIONS, SAME_OBJECT_IOU, Detector
from orthokeep.vision.inference.views import PADDING

_IMAGE = "uint8[height, width, 3] image"
_PLANES = """
    bytes = Transpose<perm=[2, 0, 1]>(image)
    first = Constant<value_ints=[0]>()
    batch = Unsqueeze(bytes, first)
    planes = Cast<to=1>(batch)
    sides = Shape<end=2>(image)
    size = Cast<to=11>(sides)
"""
_PILLOW = {
    "bilinear": 'mode="linear", antialias=1, exclude_outside=1',
    "bicubic": 'mode="cubic", cubic_coeff_a=-0.5, antialias=1, exclude_outside=1',
    "nearest": 'mode="nearest", nearest_mode="round_prefer_ceil"',
}


def around_detector(network: ModelProto, detector: Detector) -> ModelProto:
    before = f"""{_PLANES}
        longest = ReduceMax(size)
        wanted = Constant<value=double {{{detector.image_size}}}>()
        enlarged = Mul(size, wanted)
        exact = Div(enlarged, longest)
        rounded = Round(exact)
        least = Constant<value=double {{1}}>()
        fitted = Max(rounded, least)
        {_resized("bilinear")}
        stride = Constant<value_int={detector._stride}>()
        negated = Neg(scaled)
        margins = Mod(negated, stride)
        none = Constant<value_ints=[0, 0, 0, 0, 0, 0]>()
        pads = Concat<axis=0>(none, margins)
        grey = Constant<value_float={PADDING / 255}>()
        pixels = Pad(resized, pads, grey)
    """
    after = f"""
        second = Constant<value_ints=[1]>()
        by_class = Unsqueeze(objectness, second)
        most = Constant<value_ints=[{MOST_DETECTIONS}]>()
        overlap = Constant<value_floats=[{SAME_OBJECT_IOU}]>()
        threshold = Constant<value_floats=[{detector.threshold:f}]>()
        picks = NonMaxSuppression(corners, by_class, most, overlap, threshold)
        third = Constant<value_int=2>()
        kept = Gather<axis=1>(picks, third)

        last = Constant<value_ints=[2]>()
        probability = ReduceMax<keepdims=0>(probabilities, last)
        root = Sqrt(probability)
        all_scores = Mul(objectness, root)
        kept_scores = Gather<axis=1>(all_scores, kept)
        count = Shape(kept)
        flat_scores = Squeeze(kept_scores, first)
        ordered, order = TopK(flat_scores, count)
        ranked = Gather(kept, order)
        passes = GreaterOrEqual(ordered, threshold)

        xyxy = Constant<value_ints=[1, 0, 1, 0]>()
        ratio = Div(size, fitted)
        factors = Gather(ratio, xyxy)
        limits = Gather(size, xyxy)
        flat_corners = Squeeze(corners, first)
        ranked_corners = Gather(flat_corners, ranked)
        exact_corners = Cast<to=11>(ranked_corners)
        original = Mul(exact_corners, factors)
        origin = Constant<value=double {{0}}>()
        inside = Max(original, origin)
        clipped = Min(inside, limits)
        all_boxes = Cast<to=1>(clipped)
        lows, highs = Split<axis=1, num_outputs=2>(all_boxes)
        x_and_y = Greater(highs, lows)
        has_width, has_height = Split<axis=1, num_outputs=2>(x_and_y)
        both = And(has_width, has_height)
        has_area = Squeeze(both, second)
        shown = And(passes, has_area)

        boxes = Compress<axis=0>(all_boxes, shown)
        scores = Compress<axis=0>(ordered, shown)
        chosen = Compress<axis=0>(ranked, shown)
        best = ArgMax<axis=2, keepdims=0>(probabilities)
        flat_best = Squeeze(best, first)
        classes = Gather(flat_best, chosen)
    """
    return _wrapped(network, before, after, "float[objects, 4] boxes, ", detector.classes)


def around_classifier(
    network: ModelProto, preparation: Preparation, classes: Sequence[str]
) -> ModelProto:
    """As timm does: scale the shorter side, and cut out the middle."""
    _, height, width = preparation.input_size
    scaled = [int(side / preparation.crop_pct) for side in (height, width)]
    mode = preparation.crop_mode
    if preparation.interpolation not in _PILLOW or mode == "border" or height != width:
        raise InputError("ONNX cannot prepare images as this model needs them; export with --fixed")
    reference = "ReduceMin(size)" if mode == "center" else "Identity(size)"
    before = f"""{_PLANES}
        reference = {reference}
        wanted = Constant<value=double[2] {{{scaled[0]}, {scaled[1]}}}>()
        enlarged = Mul(size, wanted)
        exact = Div(enlarged, reference)
        fitted = Floor(exact)
        {_resized(preparation.interpolation)}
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
    after = """
        second = Constant<value_ints=[1]>()
        scores = ReduceMax<keepdims=0>(probabilities, second)
        classes = ArgMax<axis=1, keepdims=0>(probabilities)
    """
    return _wrapped(network, before, after, "", classes)


def _resized(interpolation: str) -> str:
    """From `planes` to the size `fitted`. Pillow goes across and then down, in whole bytes."""

    def along(axis: int, source: str, side: str, result: str) -> str:
        return f"""
            exact{axis} = Resize<axes=[{axis}], {_PILLOW[interpolation]}>({source}, , , {side})
            lifted{axis} = Add(exact{axis}, one_half)
            whole{axis} = Floor(lifted{axis})
            {result} = Clip(whole{axis}, black, white)
        """

    return f"""
        scaled = Cast<to=7>(fitted)
        new_height, new_width = Split<num_outputs=2>(scaled)
        black = Constant<value_float=0.0>()
        one_half = Constant<value_float=0.5>()
        white = Constant<value_float=255.0>()
        {along(3, "planes", "new_width", "narrowed")}
        {along(2, "narrowed", "new_height", "lowered")}
        resized = Div(lowered, white)
    """


def _wrapped(
    network: ModelProto, before: str, after: str, outputs: str, classes: Sequence[str]
) -> ModelProto:
    ports = [one.name for one in (*network.graph.input, *network.graph.output)]
    inner = onnx.compose.add_prefix_graph(network.graph, "net/")
    for node in inner.node:
        for names in (node.input, node.output):
            names[:] = [name[4:] if name[4:] in ports else name for name in names]
    outputs += "float[objects] scores, int64[objects] classes, string[objects] names"
    graph = onnx.parser.parse_graph(f"orthokeep ({_IMAGE}) => ({outputs}) {{ {before} }}")
    after += "names = Gather(class_names, classes)"
    graph.node.extend([*inner.node, *onnx.parser.parse_graph(f"g () => () {{ {after} }}").node])
    encoded = [name.encode() for name in classes]
    names = onnx.helper.make_tensor("class_names", TensorProto.STRING, [len(encoded)], encoded)  # type: ignore[arg-type]
    graph.initializer.extend([*inner.initializer, names])
    network.graph.CopyFrom(graph)
    return network
