"""Storing a model with its memory and its history."""
