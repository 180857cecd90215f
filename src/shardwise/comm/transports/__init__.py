"""The ways of moving tensors among a group of ranks, behind one interface."""
