"""Finding models, reading their configs, and loading, swapping and unloading them."""
