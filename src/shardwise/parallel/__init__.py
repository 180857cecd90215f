"""A policy carried out on a model: which layers are split over which ranks, and how those ranks stay in step."""
