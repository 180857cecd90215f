"""`shardwise quantize`: a model within a budget of bits."""
