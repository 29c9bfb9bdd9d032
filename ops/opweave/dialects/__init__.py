"""The meaning of each source op: a folder for each framework, a module for each family."""
