"""A run's curves, for TensorBoard, a CSV file, Weights & Biases and MLflow."""

from shardwise.train.trackers.trackers import NAMES, Trackers, check_trackers
