"""The defaults of Ultralytics' `predict`, which a YOLO keeps in PyTorch and in ONNX."""

IMAGE_SIZE = 640
THRESHOLD = 0.25
SAME_OBJECT_IOU = 0.7
MOST_DETECTIONS = 300
LOWEST_SCORE = 0.001  # that its `val` counts
