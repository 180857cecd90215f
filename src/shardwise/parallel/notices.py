"""Warnings that every rank comes upon in every step."""

import logging


class Notices:
    """Each is said once, by the rank that `speaks`."""

    def __init__(self, speaks: bool) -> None:
        self._speaks, self._said = speaks, set[str]()

    def say(self, text: str) -> None:
        if self._speaks and text not in self._said:
            logging.getLogger("shardwise").warning("%s", text)
        self._said.add(text)
