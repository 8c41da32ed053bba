"""What the families in PyTorch share."""
