"""Runs a chat template as transformers does, but within limits on time and size.

A template comes with a checkpoint, so it is not trusted. Jinja's sandbox keeps it away from Python's internals. On top
of that, every loop turn and call counts against a CPU-time budget, and no operation may build a huge value.
"""

import functools
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5.0
MAX_SIZE = 64 << 20
_MAX_INT_BITS = 4096
_MAX_ITEMS = 1 << 20

_DICT_ATTRIBUTES = frozenset(dir(dict))
# What can return far more than it is given, by a width or by repeating an argument.
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "to_bytes"})
_GROWING = _PADDING | {"replace", "join", "format", "format_map", "wordwrap"}
_HUGE_WIDTH = re.compile(r"[%:][^\s%{}]{0,4}(\d{7}|[*{])")


class RenderError(Exception):
    """The template refused its input, failed on it, or passed a limit."""


class LimitError(RenderError):
    pass


class _Budget(threading.local):
    deadline = float("inf")
    steps = 0


_budget = _Budget()


class Program:
    """A compiled template. Compiling raises RenderError too."""

    def __init__(self, text: str) -> None:
        try:
            tree = _ENVIRONMENT.parse(text)
            self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            names = list(tree.find_all(nodes.Name))
            self.names = frozenset(node.name for node in names)
            self.own_names = {node.name for node in names if node.ctx != "load"} | {"loop", *_ENVIRONMENT.globals}
            self.own_names |= {node.name for node in tree.find_all(nodes.Macro)}
            # What a template tests with `is defined` before setting it is a default for the caller to change.
            tests = (node.node for node in tree.find_all(nodes.Test) if node.name in ("defined", "undefined"))
            self.own_names -= {node.name for node in tests if isinstance(node, nodes.Name)}
            self._template = _ENVIRONMENT.from_string(_Meter().visit(tree).set_environment(_ENVIRONMENT))
        except TemplateSyntaxError as error:
            raise RenderError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise RenderError(str(error)) from None

    def render(self, variables: Mapping[str, Any], seconds: float = MAX_SECONDS) -> str:
        _budget.deadline = time.thread_time() + seconds
        parts, size = [], 0
        try:
            for part in self._template.generate(variables):
                parts.append(part)
                size += len(part)
                if size > MAX_SIZE:
                    _too_large()
        except RenderError:
            raise
        except TemplateError as error:
            raise RenderError(str(error)) from None
        except Exception as error:
            raise RenderError(f"{type(error).__name__}: {error}") from None
        finally:
            _budget.deadline = float("inf")
        return "".join(parts)


def _step() -> None:
    _budget.steps += 1
    if _budget.steps % 16 == 0 and time.thread_time() > _budget.deadline:
        raise LimitError("it ran for too long")


def _too_large() -> NoReturn:
    raise LimitError("it built a value that is too large")


def _metered(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _step()
        yield item


def _sized(value: Any) -> Any:
    if len(value) > (MAX_SIZE if isinstance(value, str) else _MAX_ITEMS):
        _too_large()
    return value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a method or filter call by an upper estimate of its result, before that is built."""
    length = len(subject) if isinstance(subject, Sized) else 1
    texts = [each for each in arguments if isinstance(each, str)]
    longest = max(map(len, texts), default=0)
    if name in _PADDING:
        width = max([longest, *(each for each in arguments if isinstance(each, int))])
        places = 1 + subject.count("\n") + subject.count("\t") if isinstance(subject, str) else 64
        estimate = width * places
    elif name == "replace" and isinstance(subject, str) and len(texts) == 2:
        estimate = subject.count(texts[0]) * len(texts[1])
    elif name.startswith("format"):
        estimate = MAX_SIZE + 1 if _HUGE_WIDTH.search(str(subject)) else 0
    else:
        estimate = length * max([longest, *(len(each) for each in arguments if isinstance(each, Sized))])
    if estimate > MAX_SIZE:
        _too_large()


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, args[subject_at], [*args[subject_at + 1 :], *kwargs.values()])
        return function(*args, **kwargs)

    return guarded


def _joined(parts: Iterable[str]) -> str:
    parts = list(parts)
    if sum(map(len, parts)) > MAX_SIZE:
        _too_large()
    return "".join(parts)


class _Meter(NodeTransformer):
    """Sends each loop's items, and each result of `~`, through a check."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_metered", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_sized", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """Training templates mark the assistant's tokens with {% generation %}. It only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_joined)  # type: ignore[assignment]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what templates do, and Jinja reaches it by way of an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        _step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if (name := getattr(method, "__name__", None)) in _GROWING:
            _check_growth(str(name), getattr(method, "__self__", ""), [*args, *kwargs.values()])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+":
            total = left + right
            return _sized(total) if isinstance(total, (str, list, tuple)) else total
        if operator == "%":
            if isinstance(left, str):
                _check_growth("format", left, [])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_INT_BITS:
                _too_large()
        elif operator == "*":
            count, items = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(items, Sized) and count * len(str(items)) > MAX_SIZE:
                _too_large()
        return super().call_binop(context, operator, left, right)


def _raise_exception(message: object) -> NoReturn:
    raise RenderError(str(message))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    _check_growth("indent", None, [indent])
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
_ENVIRONMENT.filters.update(
    {name: _guarded(name, _ENVIRONMENT.filters[name]) for name in _GROWING & set(_ENVIRONMENT.filters)}
)
_ENVIRONMENT.filters.update(tojson=_tojson, _metered=_metered, _sized=_sized)
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
del _ENVIRONMENT.globals["lipsum"]
