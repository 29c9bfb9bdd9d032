"""TensorFlow's SavedModel: a folder with a graph and its signatures, a checkpoint of its variables, and assets."""
