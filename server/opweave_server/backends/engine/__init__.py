"""Models that the op engine runs."""
