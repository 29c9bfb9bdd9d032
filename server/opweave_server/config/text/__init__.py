"""What a model does with text, from its own files and from the `text_` parameters."""
