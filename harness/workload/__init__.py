"""The inputs that a model is run on, read from files or generated."""
