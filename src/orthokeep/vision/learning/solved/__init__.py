"""Learning by solving: linear heads from running sums, in numpy."""
