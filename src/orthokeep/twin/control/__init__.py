"""Optimisation: the loss at the outlets, and the set-points that lower it."""
