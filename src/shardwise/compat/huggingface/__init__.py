"""What transformers, accelerate and TRL need in a process in which `import deepspeed` finds shardwise."""
