"""A model with its memory: making that, and reading and writing both."""
