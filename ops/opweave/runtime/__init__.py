"""The plan, its executor, and onnxruntime sessions."""
