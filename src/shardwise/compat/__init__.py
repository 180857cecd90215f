"""DeepSpeed's names, for `import shardwise as deepspeed` and for scripts that import `deepspeed` itself."""
