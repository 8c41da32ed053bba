"""Data reconciliation: a node's estimate of its flows, and the detection of faulty sensors."""
