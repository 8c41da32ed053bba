"""From detections on a belt to mass flow."""
