"""What an op's author uses: the builder, `op`, the registry and quantisation."""
