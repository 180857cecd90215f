"""`shardwise eval`: a model's perplexity, and its KL divergence from another."""
