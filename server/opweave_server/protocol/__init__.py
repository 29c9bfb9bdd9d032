"""Tensors to and from JSON, binary and protobuf; their validation; the kinds of error."""
