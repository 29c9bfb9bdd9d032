"""From a graph of source ops to a plan: lower, fold, legalize, partition."""
