"""What TF Serving's gRPC and REST APIs exchange: tensors, Examples, and the descriptions of signatures."""
