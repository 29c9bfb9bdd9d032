"""From a graph of source ops to a plan. Each pass is one small module."""
