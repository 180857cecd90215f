"""Predicts a training run's memory and traffic from a model's config, and chooses its settings."""
