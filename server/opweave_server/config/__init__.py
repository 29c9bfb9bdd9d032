"""Reads config.pbtxt and a model's own files."""
