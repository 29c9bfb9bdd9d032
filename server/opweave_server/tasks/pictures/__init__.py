"""Pictures and camera frames to tensors, and the outputs of picture models to labels, boxes and masks."""
