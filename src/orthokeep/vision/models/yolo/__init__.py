"""Ultralytics' detectors: a frozen network, a student beside it, and vetoes on its scores."""
