"""Stages that wrap a model's scheduler, each only where the model needs it."""
