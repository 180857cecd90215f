"""Suggestions for misspelt names."""

import difflib
from collections.abc import Iterable


def nearest(word: str, choices: Iterable[str]) -> str | None:
    by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.7)
    return by_lowercase[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The sentence that ends an error about `word`: the nearest choice or, if none is near, all of them."""
    choices = sorted(choices)
    match = nearest(word, choices)
    return f"Did you mean '{match}'?" if match else f"The choices are: {', '.join(choices)}."
