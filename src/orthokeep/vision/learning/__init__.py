"""Changing a model: lessons, training, merging, and edits of its classes."""
