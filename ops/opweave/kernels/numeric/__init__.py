"""Linear algebra, random numbers, convolution and pooling."""
