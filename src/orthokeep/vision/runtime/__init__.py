"""What is done with detections: scoring, drawing and mass flow. It needs no torch."""
