"""What stands in for DeepSpeed's modules, such as `deepspeed.comm`. `names` says under which name each is served."""
