"""Structured output: llguidance says which tokens keep the output inside a grammar.

A matcher that is given an invalid token fails for good, so drafts are trimmed before it sees them.
"""

import copy
import json
import re
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Self

from tokenwire._common.json_layout import JSON_WHITESPACE
from tokenwire.errors import RequestError
from tokenwire_backend.engine.request import Constraint, Grammar, ReasoningBlock, ReasoningMarker
from tokenwire_backend.sampling.processors import LogitEdits, SequenceProcessor

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# llguidance's own test takes Lark's `?start:` for GBNF, and holds the GIL for a time that is quadratic in blank lines.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_NO_ROLLBACK = re.compile(r"\b(?:stop|max_tokens)\s*=")  # Lark attributes that a matcher cannot undo
_BRACKETED = re.compile(r"<[^<>\s]{1,64}>|\[[\w/]{1,64}\]")  # as special tokens are written


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer_json = tokenizer_json
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._tokenizer: LLTokenizer | None = None
        self._special_texts: frozenset[str] = frozenset()
        self._lock = threading.Lock()

    def load(self) -> "LLTokenizer":
        """Indexes the vocabulary, once. That can hold the GIL for seconds, so a server does it before it is ready."""
        with self._lock:
            if self._tokenizer is None:
                from llguidance import LLTokenizer

                if not self._eos_token_ids:
                    raise RequestError("structured output needs an EOS token, and this model has none")
                try:
                    self._tokenizer = LLTokenizer(self._tokenizer_json, eos_token=self._eos_token_ids)
                except ValueError as error:
                    raise RequestError(f"structured output cannot use this model's tokenizer: {error}") from None
                added = json.loads(self._tokenizer_json)["added_tokens"]
                self._special_texts = frozenset(token["content"] for token in added if token["special"])
                self._tokenizer_json = ""
            return self._tokenizer

    def compile(self, grammar: Grammar, no_eos_before: int) -> "GrammarMask":
        from llguidance import LLMatcher, LLParserLimits

        tokenizer = self.load()
        # llguidance tokenizes forced text like a prompt, so text that spells a special token would become that token.
        named = {text for each in grammar.any_of for text in _BRACKETED.findall(each.text.replace("\\", ""))}
        try:
            text = _combine(grammar, forcing=named.isdisjoint(self._special_texts))
        except (ValueError, RecursionError) as error:
            raise _unenforceable(grammar, str(error)) from None
        matcher = LLMatcher(tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first is the slowest, and can show that the grammar is too complex
        if matcher.is_error():
            raise _unenforceable(grammar, matcher.get_error())
        takes_drafts = not any(each.kind == "grammar" and _NO_ROLLBACK.search(each.text) for each in grammar.any_of)
        return GrammarMask(matcher, self._vocab_size, self._eos_token_ids, no_eos_before, takes_drafts)


class GrammarMask(SequenceProcessor):
    def __init__(
        self, matcher: "LLMatcher", vocab_size: int, eos_token_ids: list[int], no_eos_before: int, takes_drafts: bool
    ) -> None:
        self._matcher = matcher
        self._takes_drafts = takes_drafts
        self._bytes = 4 * -(-vocab_size // 32)
        self._eos_token_ids = eos_token_ids
        self._no_eos_before = no_eos_before
        self._length = 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._length += 1

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)
        self._length -= count

    def fork(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def trim(self, drafts: list[int]) -> list[int]:
        return drafts[: self._matcher.validate_tokens(drafts)] if drafts and self._takes_drafts else []

    def emit(self, edits: LogitEdits, row: int) -> None:
        mask = self._matcher.compute_bitmask()[: self._bytes].ljust(self._bytes, b"\0")
        if self._matcher.is_error():
            edits.failures[row] = f"the grammar could not be followed: {_summary(self._matcher.get_error())}"
            return
        edits.masks.append((row, self._without_eos(mask) if self._length < self._no_eos_before else mask))

    def _without_eos(self, mask: bytes) -> bytes:
        """Bans EOS, unless nothing else is allowed."""
        others = bytearray(mask)
        for token in self._eos_token_ids:
            others[token // 8] &= ~(1 << token % 8)
        return mask if others == bytes(len(mask)) else bytes(others)


def _combine(grammar: Grammar, *, forcing: bool) -> str:
    """One llguidance grammar: the reasoning, if any, and then one of the answers."""
    if not grammar.any_of:
        raise ValueError("it allows no answer")
    # Literals make one lexeme, since thousands of choices would be too many alternatives for the parser.
    literals = [_quoted(each.text) for each in grammar.any_of if each.kind == "literal"]
    parts = [_translate(each) for each in grammar.any_of if each.kind != "literal"]
    if literals:
        parts.append({"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(literals)}"})
    if len(parts) == 1 and grammar.reasoning is None and not grammar.frame and forcing:
        return json.dumps({"grammars": parts})
    answer = " | ".join(f"@answer{index}" for index in range(len(parts)))
    rules = f"start: reasoning ({answer})\n{_reasoning(grammar.reasoning)}" if grammar.reasoning else f"start: {answer}"
    if grammar.frame:
        rules = f"{grammar.frame}\nanswer: {answer}"
    if not forcing:
        rules = f'%llguidance {{"no_forcing": true}}\n{rules}'
    named = [{**part, "name": f"answer{index}"} for index, part in enumerate(parts)]
    return json.dumps({"grammars": [{"lark_grammar": rules}, *named]})


def _translate(constraint: Constraint) -> dict[str, Any]:
    from llguidance import LLMatcher

    if constraint.kind == "grammar":
        return {"lark_grammar": _as_lark(constraint.text)}
    if constraint.kind == "regex":
        text = LLMatcher.grammar_from_regex(constraint.text)
    elif isinstance(schema := json.loads(constraint.text), dict) or schema is True:
        schema_text = "{}" if schema is True else constraint.text
        text = LLMatcher.grammar_from_json_schema(schema_text, defaults={"whitespace_pattern": JSON_WHITESPACE})
    else:
        raise ValueError("a JSON schema must be an object")
    if not text.lstrip().startswith("{"):
        return {"lark_grammar": text}
    part: dict[str, Any] = json.loads(text)["grammars"][0]
    return part


def _as_lark(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    if text.lstrip().startswith("{"):
        raise ValueError("a grammar is written in Lark or GBNF, and this looks like JSON")
    if not _GBNF_RULE.search(text):
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises plain ones
        raise ValueError(f"it is not valid GBNF: {error}") from None


def _reasoning(reasoning: ReasoningBlock) -> str:
    opening = "" if reasoning.opened else _symbol(reasoning.open)
    # The model may also spell the closing marker with ordinary tokens. The frontend takes that as the end too.
    by_token = "" if reasoning.close.token_id is None else f" | TEXT {_symbol(reasoning.close)}"
    return "\n".join(
        [
            f"reasoning: ({opening} thought GAP?){'' if reasoning.opened else '?'}",
            f"thought: spelt{by_token}",
            f"spelt[lazy]: TEXT {_symbol(ReasoningMarker(reasoning.close.text))}",
            "TEXT: /(?s:.*)/",
            r"GAP: /\n{1,2}/",
        ]
    )


def _symbol(marker: ReasoningMarker) -> str:
    return _quoted(marker.text) if marker.token_id is None else f"<[{marker.token_id}]>"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark's lexer takes no bare DEL


def _unenforceable(grammar: Grammar, reason: str) -> RequestError:
    reason = _summary(reason).replace("Unimplemented keys", "unsupported keywords")
    if "regex parse error" in reason and any(each.kind == "json_schema" for each in grammar.any_of):
        reason = f'the keyword "pattern" or "patternProperties": {reason}'
    return RequestError(f"{grammar.field} cannot be enforced: {reason}", field=grammar.field)


def _summary(reason: str) -> str:
    if reason.startswith("NoExtensionBias"):
        return "no text satisfies it"
    return " ".join(reason.split())[:1000]
