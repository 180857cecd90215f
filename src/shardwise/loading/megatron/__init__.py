"""Checkpoints that Megatron's tensor-parallel ranks saved in slices."""
