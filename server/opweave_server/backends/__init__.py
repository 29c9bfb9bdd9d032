"""From a model's spec to a running version."""
