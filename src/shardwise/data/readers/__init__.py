"""Data files into rows: one module for each family of formats. None knows what a row means."""
