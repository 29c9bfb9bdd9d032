"""gRPC on our own event loop. Only connection.py knows the HTTP/2 library."""
