"""Comparisons with other servers and engines. Each peer is installed once, into a virtual environment of its own."""
