"""Whatever llama.cpp would compute in another way is refused."""

from shardwise.errors import ModelError


def cannot_write(cause: str) -> ModelError:
    return ModelError(f"This model cannot be written as GGUF: {cause}. Write a quantized folder instead.")


def require(holds: object, cause: str) -> None:
    if not holds:
        raise cannot_write(cause)
