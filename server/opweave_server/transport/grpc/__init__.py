"""The gRPC port. `native` serves it on our own event loop, and `grpcio_listener` through grpcio."""
