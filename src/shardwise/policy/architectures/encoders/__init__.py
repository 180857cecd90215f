"""Encoders, and models that have one beside a decoder or a second tower."""
