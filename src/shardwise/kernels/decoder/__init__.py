"""The native decoder. Its twin is the forward of the model that it was read from."""
