"""Defaults that the command line shows without importing torch."""

DETECTOR_BACKBONE = "mobilenetv3_large_100.ra_in1k"
EMBEDDING_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
CLASSIFIER_BACKBONE = "resnet18.a1_in1k"
MAX_CLASS_FORGETTING = 0.1  # the drop in one old class's F1 above which a lesson is refused
MAX_FORGETTING = 0.05

# Of an input's longer side. The second is for a model's file, which may have been made elsewhere.
LARGEST_TO_TRAIN, LARGEST_IMAGE_SIZE = 4096, 8192

MOST_SAMPLES = 2000  # images from which a memory is made

HOST, PORT, KEEP = "127.0.0.1", 8765, "200MB"  # of the operator's page
PERIOD = 60.0  # seconds, for which `count` gives counts
