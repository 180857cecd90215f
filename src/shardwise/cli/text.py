"""Results as text."""

import json
import math
from typing import Any


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"


def json_line(result: dict[str, Any]) -> str:
    """Strict JSON in ASCII, with null for NaN and infinity."""

    def finite(value: Any) -> Any:
        if isinstance(value, list):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({key: finite(value) for key, value in result.items()}, allow_nan=False)
