"""Online updates of a machine's model, under a memory of the ranges that are not visited."""
