"""Where a batch runs: compute threads, and the child processes of Python models."""
