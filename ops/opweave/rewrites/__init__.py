"""Passes from a Graph to a Graph that gives the same answers."""
