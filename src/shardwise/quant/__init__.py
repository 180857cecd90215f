"""Which of a model's matrices are quantized and to what, and the files that hold the result."""
