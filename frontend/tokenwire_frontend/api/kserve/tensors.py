"""The protocol's two datatypes that text generation needs, BYTES and BOOL, in their raw and typed forms."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from tokenwire._common.json_reader import Harmless, Int32, JsonObject, Refused, shown
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.limits import MAX_PROMPTS

INPUTS = {
    "text_input": "BYTES",
    "stream": "BOOL",
    "sampling_parameters": "BYTES",
    "exclude_input_in_output": "BOOL",
    "return_finish_reason": "BOOL",
}


class TensorParameters(JsonObject):
    binary_data: bool | None = None
    binary_data_size: Int32 | None = None

    other_fields = {
        "content_type": Harmless(),
        **dict.fromkeys(
            ("shared_memory_region", "shared_memory_byte_size", "shared_memory_offset", "classification"),
            Refused("is not supported; leave it out"),
        ),
    }


def add_input(inputs: dict[str, Any], name: str, datatype: str, shape: Sequence[int], data: bytes | list[Any]) -> None:
    """Adds a tensor, raw or as elements, as a plain value: a list for text_input and one element for the others."""
    if name not in INPUTS:
        raise RequestError(f"there is no input {shown(name)}; the inputs are {', '.join(INPUTS)}", field="inputs")
    if name in inputs:
        raise RequestError(f"{name} is given twice", field=name)
    if datatype != INPUTS[name]:
        raise RequestError(f"{name} must have the datatype {INPUTS[name]}; got {shown(datatype)}", field=name)
    most = MAX_PROMPTS if name == "text_input" else 1
    if len(shape) > 8 or min(shape, default=1) < 1 or (count := math.prod(shape)) > most:
        wanted = f"1 to {most} elements" if most > 1 else "one element"
        raise RequestError(f"the shape of {name} must give it {wanted}, as [1] does", field=name)
    if isinstance(data, bytes):
        data = _split(data, count, name) if datatype == "BYTES" else [byte != 0 for byte in data[: count + 1]]
    if len(data) != count:
        raise RequestError(f"the data of {name} does not match its shape {list(shape)}", field=name)
    try:
        elements = [each.decode() if isinstance(each, bytes) else each for each in data]
    except UnicodeDecodeError:
        raise RequestError(f"{name} must be text in UTF-8", field=name) from None
    inputs[name] = elements if name == "text_input" else elements[0]


def _split(raw: bytes, count: int, name: str) -> list[bytes]:
    elements: list[bytes] = []
    end = 0
    while end < len(raw) and len(elements) < count:
        start = end + 4
        end = start + int.from_bytes(raw[end:start], "little")
        elements.append(raw[start:end])
    if end != len(raw):
        raise RequestError(
            f"the raw data of {name} must be {count} element(s), each a 4-byte little-endian length and then the bytes",
            field=name,
        )
    return elements


def raw_bytes(texts: Iterable[str]) -> bytes:
    return b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, texts))
