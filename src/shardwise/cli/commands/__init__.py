"""A module for each command: its flags, and how its result reads."""
