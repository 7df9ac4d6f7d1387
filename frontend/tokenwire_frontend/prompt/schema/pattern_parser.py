"""Parses the regular expressions in schemas.

The standard names JavaScript's dialect, but schemas also come from Python, Rust and Go, so their additions are read
too. Where dialects differ, JavaScript's meaning holds: \\d and \\w are ASCII, and $ is the very end.
"""

import re

import regex

from tokenwire_frontend.prompt.schema import regular
from tokenwire_frontend.prompt.schema.regular import ANY_CHAR, ANY_TEXT, EMPTY, Expression, Op, escape

_MAX_DEPTH = 32
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,9})\}|\{([0-9]{0,9}),([0-9]{0,9})\})([?+]?)")
_GROUP = re.compile(r"\((?:\?(?:(<?[=!]|>)|P?<([^\W\d]\w*)>|([a-zA-Z]*)(?:-([a-z]+))?([:)])))?")
_REFERENCE = re.compile(r"\\([1-9][0-9]?)|\\k<(\w+)>|\(\?P=(\w+)\)")
_COMMENT = re.compile(r"\(\?#[^)]*\)")
_SPACE = re.compile(r"\s+|#.*")
_SURROGATE_PAIR = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE_POINT = re.compile(r"\\(?:[ux]\{(H{1,6})\}|x(H{2})|u(H{4})|U(H{8}))".replace("H", "[0-9a-fA-F]"))
_OCTAL = re.compile(r"\\(0[0-7]{0,2})")
_CONTROL = re.compile(r"\\c([a-zA-Z])")
_PROPERTY = re.compile(r"\\[pP](?:\{[\w= -]{1,64}\}|[A-Z])|\\[sS]")
_POSIX_CLASS = re.compile(r"\[:(?:alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit):\]")
_SHORTHANDS = {
    r"\d": "0-9",
    r"\D": r"\x00-\x2f\x3a-\U0010ffff",
    r"\w": r"0-9A-Z_a-z",
    r"\W": r"\x00-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-\U0010ffff",
}
_ESCAPED = {"a": "\a", "b": "\b", "e": "\x1b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_ANCHORS = {"^": Op.START, r"\A": Op.START, "$": Op.END, r"\Z": Op.END, r"\z": Op.END}


class PatternParser:
    """`parse` gives the tree, or raises ValueError. After it, `python` is the same pattern for the `regex` library."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._at = 0
        self._flags: set[str] = set()
        self._groups: list[str | None] = []
        self._references: set[str] = set()
        self._python: list[str] = []

    @property
    def python(self) -> str:
        return "".join(self._python)

    def parse(self) -> Expression:
        tree = self._alternatives(0)
        if self._at < len(self._source):
            raise ValueError("a ) has no (")
        if missing := self._references - {*self._groups, *map(str, range(1, len(self._groups) + 1))}:
            raise ValueError(f"there is no group {missing.pop()[:40]}")
        return tree

    def _take(self, token: re.Pattern[str]) -> re.Match[str] | None:
        if found := token.match(self._source, self._at):
            self._at = found.end()
        return found

    def _accept(self, text: str) -> bool:
        if found := self._source.startswith(text, self._at):
            self._at += len(text)
        return found

    def _alternatives(self, depth: int) -> Expression:
        if depth > _MAX_DEPTH:
            raise ValueError(f"its groups are nested more than {_MAX_DEPTH} deep")
        branches: list[list[Expression]] = [[]]
        while self._at < len(self._source) and self._source[self._at] != ")":
            if self._accept("|"):
                self._python.append("|")
                branches.append([])
            elif not self._take(_COMMENT) and not ("x" in self._flags and self._take(_SPACE)):
                branches[-1].append(self._quantified(self._atom(depth)))
        return regular.union(*(regular.concat(*items) for items in branches))

    def _quantified(self, atom: Expression) -> Expression:
        if not (found := self._take(_QUANTIFIER)):
            return atom
        sign, exactly, least, most, mode = found.groups()
        low = int(sign == "+") if sign else int(exactly or least or 0)
        high = 1 if sign == "?" else int(exactly or most) if exactly or most else None
        if high is not None and high < low:
            raise ValueError(f"the counts in {found[0]} are out of order")
        self._python.append(regular.quantifier(low, high) + mode)
        repeated = regular.repeat(atom, low, high)
        return Expression(Op.IRREGULAR, (repeated,)) if mode == "+" else repeated

    def _atom(self, depth: int) -> Expression:
        first = self._source[self._at]
        if first in "*+?{" and _QUANTIFIER.match(self._source, self._at):
            raise ValueError(f"a {first} has nothing to repeat")
        if first in "^$\\(" and (assertion := self._assertion()):
            return assertion
        if first == "(":
            return self._group(depth)
        if self._accept("."):
            atom = ANY_CHAR if "s" in self._flags else Expression(Op.CHAR, char_class=r"[^\n\r]")
        elif self._accept("["):
            atom = self._char_class()
        elif named := self._named_class():
            atom = Expression(Op.CHAR, char_class=f"[{named}]")
        else:
            char = self._char()
            atom = regular.NOTHING if "\ud800" <= char <= "\udfff" else regular.one_char(char)
        if "i" in self._flags and atom.op is Op.CHAR:
            atom = Expression(Op.CHAR, char_class=f"(?i:{atom.char_class})")
        self._python.append(regular.to_regex(atom))
        return atom

    def _assertion(self) -> Expression | None:
        if found := self._take(_REFERENCE):
            self._references.add(group := found[1] or found[2] or found[3])
            # In JavaScript, a reference to a group that took no part matches the empty string.
            self._python.append(rf"(?{'i' if 'i' in self._flags else ''}:(?({group})\g<{group}>))")
            return Expression(Op.IRREGULAR, (ANY_TEXT,))
        for text in (r"\b", r"\B", *("^$" if "m" in self._flags else "")):
            if self._accept(text):
                self._python.append(f"(?am:{text})")
                return Expression(Op.IRREGULAR, (EMPTY,))
        for text, op in _ANCHORS.items():
            if self._accept(text):
                self._python.append(r"(?:\A)" if op is Op.START else r"(?:\Z)")
                return Expression(op)
        return None

    def _group(self, depth: int) -> Expression:
        found = self._take(_GROUP)
        assert found is not None
        kind, name, flags_on, flags_off, ending = found.groups()
        if set(flags_on or "") - set("aimsuxU"):
            raise ValueError(f"{found[0][:20]} is not a known kind of group")
        outer_flags, self._flags = self._flags, self._flags.union(flags_on or "").difference(flags_off or "")
        if ending == ")":
            return EMPTY
        if not kind and not ending:
            self._groups.append(name)
        self._python.append("(?:" if ending else found[0])
        inner = self._alternatives(depth + 1)
        if not self._accept(")"):
            raise ValueError("a ( is not closed")
        self._python.append(")")
        self._flags = outer_flags
        if kind in ("=", "!"):
            return Expression(Op.AHEAD if kind == "=" else Op.NOT_AHEAD, (inner,))
        return Expression(Op.IRREGULAR, (inner if kind == ">" else EMPTY,)) if kind else inner

    def _char_class(self) -> Expression:
        negated, members = self._accept("^"), []
        # JavaScript's [] and [^] are complete. Other dialects read a ] in that place as a member, and close it later.
        closing, opening = (self._source.find(bracket, self._at + 1) for bracket in "][")
        if closing >= 0 and not 0 <= opening < closing and self._accept("]"):
            members.append(escape("]"))
        while not self._accept("]"):
            posix = self._take(_POSIX_CLASS)
            members.append(posix[0] if posix else self._named_class() or self._range())
        if body := "".join(members):
            return Expression(Op.CHAR, char_class=f"[{'^' * negated}{body}]")
        return ANY_CHAR if negated else regular.NOTHING

    def _range(self) -> str:
        low = high = self._char()
        if not self._source.startswith("-]", self._at) and self._accept("-"):
            if named := self._named_class():
                return escape(low) + escape("-") + named
            high = self._char()
        if high < low:
            raise ValueError(f"the range {low!a}-{high!a} is out of order")
        # Surrogates are no characters, and Rust refuses them as the ends of a range.
        low, high = "\ue000" if "\ud800" <= low <= "\udfff" else low, "\ud7ff" if "\ud800" <= high <= "\udfff" else high
        return "" if high < low else escape(low) if low == high else f"{escape(low)}-{escape(high)}"

    def _named_class(self) -> str | None:
        if members := _SHORTHANDS.get(self._source[self._at : self._at + 2]):
            self._at += 2
            return members
        if not (found := self._take(_PROPERTY)):
            return None
        try:
            regex.compile(found[0])
        except regex.error:
            raise ValueError(f"{found[0]} is not a Unicode property") from None
        return found[0]

    def _char(self) -> str:
        if self._source.startswith("\\", self._at):
            if found := self._take(_SURROGATE_PAIR):
                return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
            if found := self._take(_CODE_POINT):
                return chr(min(int("".join(found.groups("")), 16), 0x10FFFF))
            if found := self._take(_OCTAL):
                return chr(int(found[1], 8))
            if found := self._take(_CONTROL):
                return chr(ord(found[1]) % 32)
        escaped = self._accept("\\")
        if self._at == len(self._source):
            raise ValueError("it ends in a \\" if escaped else "a [ is not closed")
        char, self._at = self._source[self._at], self._at + 1
        return _ESCAPED.get(char, char) if escaped else char
