"""Pre- and post-processing: from texts and pictures to tensors, and from tensors to answers."""
