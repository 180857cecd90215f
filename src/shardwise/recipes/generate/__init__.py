"""`shardwise generate`: text from a model."""
