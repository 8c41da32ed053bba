"""A plain backbone under a small locator, which lessons move by projected steps."""
