"""The slow unknowns, which only the whole plant's balances tell apart.

A scale that reads 10% more, a machine that separates less well, and a feed with more of one
material can look alike to any single node. So the first feed's node, the lead, estimates them
together, from a Gaussian summary of each minute at each node.
"""
