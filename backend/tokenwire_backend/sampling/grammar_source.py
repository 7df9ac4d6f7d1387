"""Builds llguidance's matcher for a request's grammar, and puts its errors into words. It imports no torch."""

import json
import re
from typing import TYPE_CHECKING, Any

from tokenwire._common.json_layout import JSON_WHITESPACE
from tokenwire.errors import RequestError
from tokenwire_backend.engine.request import Constraint, Grammar, ReasoningBlock, ReasoningMarker

if TYPE_CHECKING:
    from llguidance import LLMatcher

TOO_COMPLEX = "it is too complex: use fewer alternatives and optional parts, and smaller counts in nested repetitions"

# An object takes about four items for each optional property. llguidance's default is 2,000.
_MAX_ITEMS_IN_ROW = 10_000
_MAX_ITEMS_IN_MASK = 200_000
# llguidance's own test takes Lark's `?start:` for GBNF, and holds the GIL for a time that is quadratic in blank lines.
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_BRACKETED = re.compile(r"<[^<>\s]{1,64}>|\[[\w/]{1,64}\]")  # as special tokens are written
_OVER_LIMIT = re.compile(r"(?i)too (many|big|complex)|schema too large|; max is|fuel|unable to determine")
# The parts of llguidance's messages that quote the grammar. It may be one that we generated.
_QUOTED_GRAMMAR = re.compile(r"^ *\d* \|.*|^ *while processing.*|<non-verbose/>|(?<=Regex is empty):.*", re.MULTILINE)


class MatcherFactory:
    def __init__(self, tokenizer_json: str, eos_token_ids: list[int]) -> None:
        """Indexes the vocabulary, which can hold the GIL for seconds."""
        from llguidance import LLTokenizer

        if not eos_token_ids:
            raise RequestError("structured output needs an EOS token, and this model has none")
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=eos_token_ids)
        except ValueError as error:
            raise RequestError(f"structured output cannot use this model's tokenizer: {error}") from None
        added = json.loads(tokenizer_json)["added_tokens"]
        self._special_texts = frozenset(token["content"] for token in added if token["special"])

    def build(self, grammar: Grammar) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # llguidance tokenizes forced text like a prompt, so text that spells a special token would become that token.
        named = {text for each in grammar.any_of for text in _BRACKETED.findall(each.text.replace("\\", ""))}
        try:
            text = _combine(grammar, forcing=named.isdisjoint(self._special_texts))
        except (ValueError, RecursionError) as error:
            raise unenforceable(grammar, str(error)[:1000]) from None
        limits = LLParserLimits(
            max_items_in_row=_MAX_ITEMS_IN_ROW, step_max_items=_MAX_ITEMS_IN_MASK, verbose_errors=False
        )
        matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and can show that the grammar is too complex
        if matcher.is_error():
            raise unenforceable(grammar, fault_of(matcher))
        return matcher


def unenforceable(grammar: Grammar, reason: str) -> RequestError:
    return RequestError(f"{grammar.field} cannot be enforced: {reason}", field=grammar.field)


def fault_of(matcher: "LLMatcher") -> str:
    reason = " ".join(_QUOTED_GRAMMAR.sub("", matcher.get_error()).split())[:1000]
    if reason.startswith("NoExtensionBias"):
        return "no text satisfies it"
    return TOO_COMPLEX if _OVER_LIMIT.search(reason) else reason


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
