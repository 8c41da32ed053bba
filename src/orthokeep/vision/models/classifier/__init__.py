"""Image classifiers that end in one linear layer."""
