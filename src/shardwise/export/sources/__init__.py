"""What gives an `ExportedModel`: a module with a way to its tensors, a checkpoint, or weights to be packed."""
