"""Bytes to calls: HTTP and gRPC, and the timeouts that they share."""
