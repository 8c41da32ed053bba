"""Orthogonal Weight Modification for any PyTorch model: `remember` and `protect`."""
