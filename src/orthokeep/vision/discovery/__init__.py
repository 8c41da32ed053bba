"""Finding what a model does not know yet: unfamiliar groups, and look-alikes of an example."""
