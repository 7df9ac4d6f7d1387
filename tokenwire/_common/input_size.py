"""Counts the values in a request before it is parsed.

Parsing turns two bytes into an object of fifty or more, so a body within the byte limit could still take seconds
and gigabytes. These checks read the raw bytes, stop at the limit, and allocate little.
"""

from google.protobuf.descriptor import Descriptor

from tokenwire.errors import RequestError

MAX_STRUCTURES = 400_000
"""JSON objects, lists and keys, or protobuf fields. A bias on every token of the largest vocabularies fits."""
MAX_ITEMS = 1 << 21
"""Values in all lists together, such as token ids."""
ALWAYS_FITS = MAX_STRUCTURES
"""An input of no more bytes than this needs no check."""

_SLICE_BYTES = 1 << 17
_LOW_BYTES = bytes(range(0x80))  # a varint has one of these, at its end


def check_json_size(text: bytes, field: str = "") -> None:
    if len(text) <= ALWAYS_FITS:
        return
    structures = items = in_string = 0
    carried = b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (carried + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        carried = b"\\" if piece.endswith(b"\\") else b""  # it escapes the next slice's first byte
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(parts[in_string::2])
        in_string ^= (len(parts) - 1) % 2
        structures += sum(map(outside_strings.count, (b"{", b"[", b":")))
        items += outside_strings.count(b",")
        _check(structures, items, field)


def check_protobuf_size(data: bytes, message: Descriptor) -> None:
    """Walks the wire format. It leaves malformed data for the parser to refuse."""
    structures = items = 0
    stack = [(message, 0, len(data))]
    try:
        while stack:
            descriptor, at, end = stack.pop()
            while at < end:
                structures += 1
                tag, at = _varint(data, at)
                if tag & 7 == 2:
                    size, at = _varint(data, at)
                    field = descriptor.fields_by_number.get(tag >> 3)
                    if field and field.message_type and not field.message_type.GetOptions().map_entry:
                        stack.append((field.message_type, at, min(at + size, end)))
                    elif field and field.is_packed:
                        packed = data[at : at + size]
                        items += len(packed) - len(packed.translate(None, _LOW_BYTES))
                    at += size
                elif tag & 7 == 0:
                    at = _varint(data, at)[1]
                else:
                    at += {1: 8, 5: 4}.get(tag & 7, 0)
                _check(structures, items, "")
    except IndexError:
        return


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts at `at`, and where it ends."""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            break
    return value, at + index + 1


def _check(structures: int, items: int, field: str) -> None:
    if structures > MAX_STRUCTURES or items > MAX_ITEMS:
        what = (
            f"{MAX_STRUCTURES} objects, lists and fields" if structures > MAX_STRUCTURES else f"{MAX_ITEMS} list items"
        )
        message = f"{field or 'the request'} holds more than {what}, which is the limit"
        raise RequestError(message, field=field)
