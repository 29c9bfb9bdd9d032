"""The HTTP transport: a short path for inference, and FastAPI behind it for everything else."""
