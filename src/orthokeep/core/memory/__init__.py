"""What is kept of the old tasks. Each file in `methods` is one way to store a layer's AAᵀ."""
