"""The adapter, its registry, and one file or folder for each family of models."""
