"""Rewrites for 8-bit integers."""
