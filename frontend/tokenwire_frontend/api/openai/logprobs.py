"""Logprobs in their three JSON shapes: OpenAI's for chats, OpenAI's for completions, and vLLM's for prompts."""

import codecs
from collections.abc import Iterable
from typing import Any

from tokenwire.v1 import inference_pb2 as pb


def chat_logprobs(entries: Iterable[pb.TokenLogprobs], tokens_as_ids: bool = False) -> dict[str, Any]:
    def described(token: pb.Logprob) -> dict[str, Any]:
        label = _id_label(token) if tokens_as_ids else token.text
        return {"token": label, "logprob": token.logprob, "bytes": list(token.raw)}

    content = [described(entry.token) | {"top_logprobs": list(map(described, entry.top))} for entry in entries]
    return {"content": content, "refusal": None}


def prompt_logprobs(entries: Iterable[pb.TokenLogprobs]) -> list[dict[str, Any] | None]:
    """For each position, token id to its logprob. The prompt's token is first, with a rank if it is in the top."""
    positions: list[dict[str, Any] | None] = []
    for entry in entries:
        ranked = [(None, entry.token), *enumerate(entry.top, start=1)]
        position = {
            str(token.token_id): {"logprob": token.logprob, "rank": rank, "decoded_token": token.text}
            for rank, token in ranked
        }
        positions.append(position if entry.token.HasField("logprob") else None)
    return positions


class CompletionLogprobs:
    """One choice's logprobs as parallel lists. `text_offset` counts characters of the choice's text across chunks."""

    def __init__(self, tokens_as_ids: bool = False) -> None:
        self._label = _id_label if tokens_as_ids else _text_label
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lists = _empty_lists()

    def add_prompt(self, entries: Iterable[pb.TokenLogprobs], prompt: str | None, *, keeps_added: bool = True) -> None:
        """Starts the lists with an echoed prompt. `prompt` is its text, or None if it came as token ids.

        The tokenizer may have added a BOS or a leading space, which the text does not have. As in vLLM, a truncated
        prompt's added tokens get no entry.
        """
        for entry in entries:
            text = self._decoder.decode(entry.token.raw)
            forms = (text, text.removeprefix(" "))
            shown = next((form for form in forms if prompt is None or prompt.startswith(form, self._offset)), None)
            if shown is not None or keeps_added:
                self._append(entry, shown or "")
        self._offset = max(self._offset, len(prompt or ""))

    def take(self, entries: Iterable[pb.TokenLogprobs]) -> dict[str, list[Any]]:
        """The lists for the next chunk."""
        for entry in entries:
            self._append(entry, self._decoder.decode(entry.token.raw))
        lists, self._lists = self._lists, _empty_lists()
        return lists

    def _append(self, entry: pb.TokenLogprobs, text: str) -> None:
        token, lists = entry.token, self._lists
        top: dict[str, float] = {}
        for each in (token, *entry.top) if token.HasField("logprob") else ():
            top.setdefault(self._label(each), each.logprob)
        lists["tokens"].append(self._label(token))
        lists["token_logprobs"].append(token.logprob if top else None)
        lists["top_logprobs"].append(top or None)
        lists["text_offset"].append(self._offset)
        self._offset += len(text)


def _empty_lists() -> dict[str, list[Any]]:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _id_label(token: pb.Logprob) -> str:
    return f"token_id:{token.token_id}"


def _text_label(token: pb.Logprob) -> str:
    """Parts of characters would all be U+FFFD and collide as keys, so they are spelt as OpenAI does: bytes:\\xe4."""
    if not token.raw:  # the model has no tokenizer
        return _id_label(token)
    if "\ufffd" not in token.text or token.text.encode() == token.raw:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.raw)
