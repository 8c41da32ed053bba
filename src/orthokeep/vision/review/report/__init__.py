"""The HTML pages of `learn --report` and `evaluate --report`."""
