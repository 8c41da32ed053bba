"""The class head: one linear layer that is solved from class statistics."""
