"""`shardwise train`: fine-tunes a causal language model, in a folder from which the run can go on."""
