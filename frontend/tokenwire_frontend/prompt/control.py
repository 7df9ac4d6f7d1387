"""Stops users from forging control tokens: only those written by the template or in an assistant's turn are real.

A template may trim, join, escape or edit a message, so looking for whole tokens in the input is not enough. Instead
every character of the input that could start a control token is masked, and the conversation is rendered again. The
control tokens of that prompt are the real ones. If the unmasked prompt has no others, it is tokenized as usual.

Otherwise the real ones get secret names, and the whole text goes through a copy of the tokenizer that knows them only
by those names. Tokenizing piece by piece would not do: Phi-3's tokens swallow the whitespace after them, and
SentencePiece puts a space before each piece.
"""

import re
import secrets
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenwire_frontend.prompt.conversation import ROLES, Conversation, PastToolCall, Turn
from tokenwire_frontend.prompt.encoder import encode_with

# Lower-case letters and digits come through tojson, repr and trim unchanged.
_MASK = f"m{secrets.token_hex(5)}"
_MASKED = re.compile(rf"{_MASK}([0-9a-f]+)z", re.IGNORECASE)
_NOTHING = "(?!)"


def unmask(text: str) -> str:
    return _MASKED.sub(lambda found: chr(int(found[1], 16)), text)


def _masked(char: str) -> str:
    return f"{_MASK}{ord(char):x}z"


def _longest_of(texts: list[str]) -> str:
    """A regular expression for sorted texts, as a trie. A flat list would be tried in full at every "<"."""
    if len(texts) == 1:
        return re.escape(texts[0])
    branches = [
        re.escape(first) + _longest_of([text[1:] for text in group])
        for first, group in groupby(texts, key=lambda text: text[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})"  # the empty branch, if any, comes last


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, literals: Iterable[str], markers: Iterable[str]) -> None:
        """Control tokens are the special ones, and the added ones that the template or a parser has as markup."""
        literals = set(literals)
        self._own_roles = {*ROLES, *literals}
        markup = "\0".join([*literals, *markers])
        added = tokenizer.get_added_tokens_decoder()
        # Gemma has added tokens for runs of whitespace, and some tokenizers for ordinary words.
        self.texts: dict[int, str] = {
            id: token.content
            for id, token in added.items()
            if token.content.strip() and (token.special or (token.content in markup and not token.content.isalnum()))
        }
        texts = sorted(set(self.texts.values()))
        self.pattern = re.compile(_longest_of(texts) if texts else _NOTHING)
        starts = {re.escape(text[0]) for text in texts if not text[0].isalnum() and not text[0].isspace()}
        starts |= {f"{text[0]}(?={re.escape(text[1:])})" for text in texts if text[0].isalnum() or text[0].isspace()}
        self._start = re.compile("|".join(starts) or _NOTHING)

        # A template that writes '<' + key + '>' lets the input supply the end of a control token. These are such ends.
        self._endings: dict[str, set[str]] = {}
        for tail in {
            literal[-size:] for literal in literals for size in range(1, 33) if self._start.match(literal[-size:])
        }:
            for text in texts:
                if text.startswith(tail) and text != tail:
                    self._endings.setdefault(text[len(tail)], set()).add(text[len(tail) :])

        self._renaming_tokenizer = Tokenizer(tokenizer.model)  # shares the model's memory
        if tokenizer.normalizer is not None:
            self._renaming_tokenizer.normalizer = tokenizer.normalizer
        if tokenizer.pre_tokenizer is not None:
            self._renaming_tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        secret = secrets.token_hex(16)
        self._aliases = {text: f"<{secret}:{id}>" for id, text in self.texts.items()}
        renamed = {
            id: AddedToken(self._aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if id in self.texts
            else token
            for id, token in added.items()
        }
        self._renaming_tokenizer.add_tokens(list(renamed.values()))
        self._real_ids = {self._renaming_tokenizer.token_to_id(token.content): id for id, token in renamed.items()}
        self._model_size = tokenizer.get_vocab_size(with_added_tokens=False)

    def mask(self, conversation: Conversation, trusted_variables: Iterable[str]) -> Conversation:
        variables = self._mask_value(conversation.variables)
        variables.update({name: conversation.variables[name] for name in trusted_variables if name in variables})
        turns = [self._mask_turn(turn) for turn in conversation.turns]
        return replace(conversation, turns=turns, tools=self._mask_value(conversation.tools), variables=variables)

    def count(self, token_ids: Iterable[int]) -> int:
        return sum(map(self.texts.__contains__, token_ids))

    def encode(self, masked_prompt: str) -> list[int]:
        """The ids of `unmask(masked_prompt)`, with no control token but those that `masked_prompt` shows."""
        text = unmask(self.pattern.sub(lambda found: self._aliases[found[0]], masked_prompt))
        token_ids: list[int] = []
        for id in encode_with(self._renaming_tokenizer, text):
            if id < self._model_size and id in self.texts and id not in self._real_ids:
                token_ids += self._spell(id)
            else:
                token_ids.append(self._real_ids.get(id, id))
        return token_ids

    def _spell(self, token_id: int) -> list[int]:
        """A control token's text, character by character. A Unigram model would match the token among its pieces."""
        model = self._renaming_tokenizer.model
        if [piece.id for piece in model.tokenize("\U0010fffd")] == [token_id]:
            return [token_id]  # the unknown token, which stands for some other text
        return [piece.id for char in self.texts[token_id] for piece in model.tokenize(char)]

    def _mask_turn(self, turn: Turn) -> Turn:
        mask = self._mask_value
        role = turn.role if turn.role in self._own_roles else mask(turn.role)
        parts = turn.parts if turn.role == "assistant" else mask(turn.parts)
        calls = [
            PastToolCall(mask(call.id), mask(call.name), mask(call.text), mask(call.arguments)) for call in turn.calls
        ]
        return Turn(turn.index, role, parts, mask(turn.name), calls, mask(turn.call_id), turn.reasoning)

    def _mask_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._mask_text(value)
        if isinstance(value, list):
            return [self._mask_value(each) for each in value]
        if isinstance(value, dict):
            return {self._mask_text(key): self._mask_value(each) for key, each in value.items()}
        return value

    def _mask_text(self, text: str) -> str:
        body, head = text.strip() if self._endings else "", ""
        if any(body.startswith(ending) or ending.startswith(body) for ending in self._endings.get(body[:1], ())):
            space, first, text = text.partition(body[0])
            head = space + _masked(first)
        return head + self._start.sub(lambda found: _masked(found[0]), text)
