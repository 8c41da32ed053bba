"""`demo`: the whole story on the simulated belt."""
