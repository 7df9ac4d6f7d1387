"""Fixed limits on a request, all well above real use, and the one reader of JSON that requests carry as text."""

import json
import math
from typing import Any

from tokenwire._common.input_size import check_json_size
from tokenwire.errors import RequestError

MAX_JSON_DEPTH = 64
MAX_TOOLS = 1024
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256
MAX_LOGPROBS = 1024
MAX_LOGPROB_TOKEN_IDS = 128
MAX_PROMPTS = 2048
MAX_CHOICES = 10_000
MAX_CACHE_SALT_LENGTH = 1024
MAX_EMBED_INPUTS = 2048
MAX_TOKENIZE_TOKENS = 1 << 20


def at_most(count: int, limit: int, what: str, field: str, flag: str = "") -> None:
    if count > limit:
        hint = f" ({flag} on the server)" if flag else ""
        raise RequestError(f"{field} has {count} {what}, and the limit is {limit}{hint}", field=field)


def read_object(text: str, field: str) -> dict[str, Any]:
    """Parses a JSON object that is safe to walk recursively and to write out again as UTF-8."""
    check_json_size(text.encode(errors="replace"), field)
    too_deep = f"{field} is nested more than {MAX_JSON_DEPTH} levels deep"
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if "\\ud" in text or "\\uD" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise RequestError(too_deep, field=field) from None
    except UnicodeEncodeError:
        raise RequestError(f"{field} has an escape for half of a surrogate pair", field=field) from None
    except ValueError as error:
        raise RequestError(f"{field} is not valid JSON: {error}", field=field) from None
    if not isinstance(value, dict):
        raise RequestError(f"{field} must be a JSON object", field=field)
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, (dict, list))]
        if not level:
            return value
    raise RequestError(too_deep, field=field)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number
