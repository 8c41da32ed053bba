"""`twin fit`: tables of splits, learned from a plant's logs and hand sorts."""
