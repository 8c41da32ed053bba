"""What is done with detections: scoring, drawing, mass flow and ONNX. It needs no torch."""
