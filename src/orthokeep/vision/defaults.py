"""Defaults that the command line shows without importing torch."""

DETECTOR_BACKBONE = "mobilenetv3_large_100.ra_in1k"
DESCRIBER = "vit_small_patch14_dinov2.lvd142m"
CLASSIFIER_BACKBONE = "resnet18.a1_in1k"
MAX_FORGETTING = 0.05
