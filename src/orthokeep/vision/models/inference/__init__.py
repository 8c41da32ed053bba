"""Running a model: the views of an image, their features, and detections."""
