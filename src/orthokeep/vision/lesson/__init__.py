"""Teaching a model new images: labels, steps, the memory and the guard."""
