"""The graph type and tensor types, and their ONNX forms."""
