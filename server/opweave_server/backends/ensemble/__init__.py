"""Models whose steps are requests to other models."""
