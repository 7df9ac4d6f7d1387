"""Images in a conversation.

Until the template is rendered, an image is a secret word in its message's text, so repairs move it like any text. The
template gets it as an image part, and writes the model's placeholder there. Each placeholder is then replaced by the
text that the model's processor gives for that image.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError

_STAND_IN = f"i{secrets.token_hex(6)}n"
_STAND_INS = re.compile(rf"{_STAND_IN}(\d+)p(\d+)x")


class ImagePlace(NamedTuple):
    message: int
    part: int


class ChatImage(NamedTuple):
    data: bytes
    field: str
    text: str
    """What stands for it in the prompt."""


ChatImages = Mapping[ImagePlace, ChatImage]


def image_as_text(place: ImagePlace, role: str, images: ChatImages | None, notes: Notes) -> str:
    """With no `images`, they have not been loaded, and the prompt only shows where they go."""
    if images is None or place in images:
        return f"{_STAND_IN}{place.message}p{place.part}x"
    field = f"messages[{place.message}].content"
    why = f"this model reads only text in a {role} message"
    if role != "tool":
        raise RequestError(f"{field} has an image, and {why}", field=field)
    # Refusing a tool's result would end an agent's session for good.
    notes.add(NoteKind.ADAPTED_MESSAGE, field, f"an image in {field} was replaced by a remark: {why}")
    return "[The tool returned an image, which you cannot read.]"


def has_image(parts: Sequence[str]) -> bool:
    return any(_STAND_IN in part for part in parts)


def template_parts(parts: Sequence[str]) -> list[dict[str, Any]]:
    """Content as transformers' templates take it."""
    items: list[dict[str, Any]] = []
    for part in parts:
        for at, text in enumerate(_STAND_INS.split(part)[::3]):
            items += [{"type": "image"}] * (at > 0) + [{"type": "text", "text": text}] * bool(text)
    return items


def places_in(parts: Sequence[str]) -> list[ImagePlace]:
    return [ImagePlace(int(message), int(at)) for part in parts for message, at in _STAND_INS.findall(part)]


def expand(prompt: str, placeholder: str, images: Sequence[ChatImage]) -> str:
    first, *others = prompt.split(placeholder)
    if len(others) != len(images):
        raise RequestError(
            f"the prompt has {placeholder} {len(others)} times for {len(images)} images: either the chat template has "
            "no place for an image in that message, or an assistant's message holds that token",
            field="messages",
        )
    return first + "".join(image.text + text for image, text in zip(images, others, strict=True))
