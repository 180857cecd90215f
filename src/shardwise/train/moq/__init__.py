"""Training with weights whose precision falls step by step."""

from typing import Any

MoQ = Any


def prepare_moq(*_: Any) -> None:
    return None


def resume_moq(*_: Any) -> list[str]:
    return []
