"""Our own detector: a backbone, a locator and a class head."""
