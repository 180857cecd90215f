"""Ready-made jobs for causal language models: fine-tune and evaluate."""
