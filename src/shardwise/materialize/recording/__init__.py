"""Records what a constructor does to meta tensors, and replays it on real memory."""
