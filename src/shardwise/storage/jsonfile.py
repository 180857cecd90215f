"""The one reader of the JSON files that come with a model."""

import json
from pathlib import Path
from typing import Any

from shardwise.errors import ModelError


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, whether it is UTF-8, 16 or 32, with or without a byte-order mark."""
    remedy = "Fix the file or download it again."
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except json.JSONDecodeError as error:
        raise ModelError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON text ({error}). {remedy}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}. {remedy}")
    return content
