"""Which models exist and which versions serve: finding, loading, swapping and unloading them."""
