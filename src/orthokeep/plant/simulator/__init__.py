"""The simulated plant: its machines, belts, camera and instruments. It does not use torch."""
