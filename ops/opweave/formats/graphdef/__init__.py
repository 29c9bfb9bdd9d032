"""TensorFlow's GraphDef: a frozen graph, or the graph of a SavedModel."""
