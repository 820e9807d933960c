"""Turns the values of any data file into JSON's."""

import base64
import json
import math
from typing import Any

_ENCODER = json.JSONEncoder(ensure_ascii=False)


def json_value(value: Any) -> Any:
    """Makes a value JSON-serializable. Bytes become a data URI, which loads as the same image, and NaN becomes null."""
    if isinstance(value, str):  # first, as most are
        return value
    if isinstance(value, dict):
        is_image = value.keys() == {"bytes", "path"} and isinstance(value["bytes"], bytes)
        return {key: json_value(each) for key, each in value.items()} if not is_image else json_value(value["bytes"])
    if isinstance(value, list | tuple):
        return list(map(json_value, value))
    if isinstance(value, bytes):
        return f"data:application/octet-stream;base64,{base64.b64encode(value).decode()}"
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | None) else str(value)


def json_text(value: Any) -> str:
    """Returns JSON that can be encoded as UTF-8. A lone surrogate from the input goes back as the same escape."""
    return _ENCODER.encode(value).encode(errors="backslashreplace").decode()
