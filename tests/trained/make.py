"""Trains the small models of other libraries that the tests start from, on drawn shapes.

That takes over a minute and runs none of orthokeep's learning, so the results are kept here.
Run it again if `scenes.py` or one of the networks changes:

    PYTHONPATH=tests python tests/trained/make.py
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import tiny_detr
import tiny_torchvision
import torch
from scenes import write_scenes

HERE = Path(__file__).parent

if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        write_scenes((scenes := Path(scratch)) / "train", 240, seed=0)
        torch.manual_seed(0)
        tiny_detr.write_trained(HERE / "rt-detr", scenes)
        for family in ("fcos", "faster"):
            tiny_torchvision.write_trained(family, HERE / f"{family}.safetensors", scenes)
