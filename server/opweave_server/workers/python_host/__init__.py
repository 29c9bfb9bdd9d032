"""The child process in which a `model.py` runs. It imports neither the engine nor the rest of the server."""
