"""The detectors of the transformers library: DETR, RT-DETR and D-FINE.

`adapter` joins them to the commands, `folder` reads and writes them, and `loss` is what a lesson
minimises. `network` says what differs between them, for `original` and `real_time` to fill in.
"""
