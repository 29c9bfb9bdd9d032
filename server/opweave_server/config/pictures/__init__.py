"""What a model wants of pictures, from its own files and from the `image_` parameters."""
