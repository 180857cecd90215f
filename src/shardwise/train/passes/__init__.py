"""How the forward and backward passes run: compiled, recomputed, and with a fused loss. All of it is off by default."""
