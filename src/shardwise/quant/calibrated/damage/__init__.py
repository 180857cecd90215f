"""Measures curvature, and predicts from it the damage that each format does to each matrix."""
