"""Saving, loading, importing and exporting."""
