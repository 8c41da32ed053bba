"""What input a family of models takes, and how it takes steps."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    has_boxes: bool = True  # or else it classifies whole images
    background: int = 1  # how many of the first outputs may be no class at all
    scales_frames: bool = False  # its `prepare_images` takes whole frames, and arrays too
    smooths: bool = True  # an image that it scales down
    decodes_whole: bool = True  # a photo that is far larger than its input
    stride: int = 1  # the input's sides are multiples of this
    mirrors: tuple[int, ...] = (0,)  # the axes along which a view may be mirrored
    zoom: tuple[float, float] = (0.8, 1.2)  # the least and the most in a view


@dataclass(frozen=True)
class Epochs:
    """For a family that needs to see each new image several times."""

    passes: int  # over the images, at most, which shortens a lesson on a few
    steps: int  # at most
    batch: int  # views of new images in a step
    rate: float  # the peak learning rate
    class_rate: float | None = None  # that of the class layers, in a lesson that adds a class
    muon: bool = True  # for the weights that mix channels; the others always take Adam's steps
    most_views: int = 10**6  # of all the images together, though each always has one
    old_batch: int = 1  # photos of the old scene that join each step, if there are any


@dataclass(frozen=True)
class Schedule:
    """Without `epochs` it is online, as in the paper: one step for each view, as it comes."""

    views: int = 4  # of each new image
    epochs: Epochs | None = None
    # Of online steps, for localisation and for classification. Without, each sizes itself.
    rates: tuple[float, float] | None = None
    damping: float | None = None  # of the memory, as in `orthokeep.remember`
    samples: int | None = None  # the most images from which the memory is made
