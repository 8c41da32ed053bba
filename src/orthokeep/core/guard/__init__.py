"""What stands between an optimizer and the weights under `protect`."""
