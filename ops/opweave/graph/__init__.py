"""The graph type, its builder, the op registry and tensor types."""
