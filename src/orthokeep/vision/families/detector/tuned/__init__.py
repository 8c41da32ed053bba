"""A backbone that `train` tunes and then freezes, with new classes solved on top of it."""
