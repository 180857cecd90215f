"""Quantized training (MoQ), apart from any engine: the schedule, the grids and their packed forms."""
