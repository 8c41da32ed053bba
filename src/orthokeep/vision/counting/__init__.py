"""Counting the objects that pass a camera."""
