"""Prompts and templates for people to read: what `tokenwire template` prints."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from tokenwire_frontend.output.detokenizer import Detokenizer
from tokenwire_frontend.prompt.chat import ChatFormat

LEGEND = "⟦control token⟧  · space  ↵ newline  → tab"
_CONTEXT = 8
_VISIBLE = {" ": "·", "\n": "↵", "\t": "→"}


@dataclass(frozen=True)
class DisplayedPrompt:
    """A prompt's token ids, with what is needed to print them."""

    ids: Sequence[int]
    detokenizer: Detokenizer
    control_ids: Container[int]

    def visible(self, start: int = 0, end: int | None = None, *, lines: bool = False) -> str:
        shown, text = [], bytearray()
        for id in self.ids[start:end]:
            if id in self.control_ids:
                shown += [_visible(text, lines), f"⟦{_visible(self.detokenizer[id], False)}⟧"]
                text.clear()
            else:
                text += self.detokenizer[id]
        return "".join(shown) + _visible(text, lines)

    def text(self) -> bytes:
        return b"".join(self.detokenizer[id] for id in self.ids)


def _visible(raw: bytes | bytearray, lines: bool) -> str:
    chars = raw.decode(errors="backslashreplace")
    shown = "".join(
        _VISIBLE.get(char) or (char if char.isprintable() and char not in "·↵→⟦⟧" else ascii(char)[1:-1])
        for char in chars
    )
    return shown.replace("↵", "↵\n") if lines else shown


def first_difference(sides: dict[str, DisplayedPrompt]) -> str | None:
    """Shows where two labelled prompts first differ, in token id or in text. None if they are equal."""
    ours, theirs = sides.values()
    pairs = [[(id, side.detokenizer[id]) for id in side.ids] for side in (ours, theirs)]
    if pairs[0] == pairs[1]:
        return None
    at = next(at for at, (one, other) in enumerate(zip_longest(*pairs)) if one != other)
    start, width = max(0, at - _CONTEXT), max(map(len, sides))
    lines = [f"first difference at token {at}"]
    for label, side in sides.items():
        token = f"id {side.ids[at]} {side.visible(at, at + 1)}" if at < len(side.ids) else "the end"
        lines.append(f"  {label:{width}}  has {token} ({len(side.ids)} tokens in all)")
    for label, side in sides.items():
        before, after = "…" * (start > 0) + side.visible(start, at), "…" * (at + _CONTEXT < len(side.ids))
        lines.append(f"  {label:{width}}  {before}▶{side.visible(at, at + _CONTEXT)}{after}")
    texts = [ours.text(), theirs.text()]
    if texts[0] == texts[1]:
        lines.append("  The text is the same, but it is tokenized differently.")
    elif texts[0].replace(b"\r\n", b"\n") == texts[1].replace(b"\r\n", b"\n"):
        lines.append("  Only the line endings differ: one side has CRLF.")
    elif texts[0].rstrip() == texts[1].rstrip():
        lines.append("  Only the whitespace at the end differs.")
    return "\n".join(lines)


def describe_capabilities(chat_format: ChatFormat) -> dict[str, str]:
    able = chat_format.template.capabilities
    if able.calls:
        calls = f"arguments as {'an object' if able.object_arguments else 'a string'}"
        calls += "" if able.parallel_calls else ", one call a turn"
        calls += ", ids shortened to 9 characters" if able.short_ids else ""
    else:
        as_content = able.tool_format and able.tool_format.call_as_content("name", "{}")
        calls = "written into the content" if as_content else "written into the content as JSON"
    prompt = {"follows": "yes", "always": "ignored: always there", "never": "ignored: never there"}
    lists = ", ".join(sorted(able.parts | able.only_parts))
    parts = f"as a list for {lists}; otherwise joined" if lists else "joined"
    return {
        "system role": "yes" if able.system else "put before the first user message",
        "developer role": "yes" if able.developer else "treated as system",
        "content parts": f"{parts} with newlines",
        "tools": "yes" if able.tools else "refused",
        "earlier tool calls": calls,
        "tool-call parser": chat_format.tools.names[0] if chat_format.tools else "none",
        "reasoning": f"{chat_format.reasoning.open} ... {chat_format.reasoning.close}"
        if chat_format.reasoning
        else "none",
        "generation prompt": prompt[able.generation_prompt],
        "turn ends with": "unknown" if able.turn_end is None else repr(able.turn_end[:40]),
        "variables": ", ".join(sorted(chat_format.template.variables)) or "none",
    }
