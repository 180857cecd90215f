"""`shardwise launch`: a supervisor here, torchrun's agent on each host, and the ranks under the agents."""
