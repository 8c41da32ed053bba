"""Changes to a model that need no image: editing its classes, and merging it with others."""
