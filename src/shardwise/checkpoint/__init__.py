"""Training state in files: our format in `native/`, DeepSpeed's in `deepspeed/`, and what is common to both."""
