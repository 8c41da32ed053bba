"""Training our own detector or classifier on a whole data set."""
