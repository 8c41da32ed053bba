"""Defaults that the command line shows without importing torch."""

BACKBONE = "resnet18.a1_in1k"
MAX_FORGETTING = 0.05
