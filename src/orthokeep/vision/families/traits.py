"""What the shared code must know of a family before it calls it."""

from dataclasses import dataclass

FOLDER, ONNX = "/", ".onnx"  # as `Traits.saved_as`


@dataclass(frozen=True)
class Schedule:
    """How a family learns that needs to see each new image several times."""

    steps: int  # at most
    batch: int  # views of new images in a step
    rate: float  # the peak learning rate
    class_rate: float | None = None  # that of the class layers, in a lesson that adds a class
    muon: bool = True  # for the weights that mix channels; the others always take Adam's steps
    views: int = 2  # of each new image
    most_views: int = 10**6  # of all the images together, though each always has one
    epochs: int = 100  # passes over the images, at most, which shortens a lesson on a few
    old_batch: int = 2  # photos of the old scene that join each step, if there are any
    damping: float | None = None  # of the memory, as in `orthokeep.remember`
    samples: int | None = None  # the most images from which the memory is made


@dataclass(frozen=True)
class Traits:
    has_boxes: bool = True  # or else it classifies whole images
    background: int = 1  # how many of the first outputs may be no class at all
    scales_frames: bool = False  # its `prepare_images` takes whole frames, and arrays too
    stride: int = 1  # the input's sides are multiples of this
    mirrors: tuple[int, ...] = (0,)  # the axes along which a view may be mirrored
    zoom: tuple[float, float] = (0.8, 1.2)  # the least and the most in a view
    batch: int = 32  # views of an image that go through the network together
    stepped_views: int = 4  # of an image, where the class outputs take one step for each
    schedule: Schedule | None = None  # without one, each image is seen once
    saved_as: str = ""  # the suffix of its library's own format, or FOLDER; empty for our file
