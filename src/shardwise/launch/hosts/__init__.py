"""`shardwise launch`: a supervisor here, an agent on each host, and the ranks under the agents."""
