"""Conversations: their turns, what a chat template makes of them, and which of that the model is to write."""
