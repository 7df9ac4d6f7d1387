"""Runs a chat template as transformers does, but within limits on time and size.

A template comes with a checkpoint, so it is not trusted. Jinja's sandbox keeps it away from Python's internals and
from files. On top of that, its loops, calls, operators and filters all go through `budget`.
"""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, Undefined, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenwire_frontend.prompt import budget
from tokenwire_frontend.prompt.budget import RenderError

_DICT_ATTRIBUTES = frozenset(dir(dict))
# These filters build no text, so their input's size is not checked. Templates apply them to `messages` inside loops,
# where the check would take quadratic time.
_UNWEIGHED_FILTERS = frozenset(
    {"length", "count", "first", "last", "list", "items", "default", "d", "reverse", "map"}
    | {"select", "reject", "selectattr", "rejectattr"}
)


class SandboxedTemplate:
    """A compiled template. Compiling raises RenderError too."""

    def __init__(self, text: str) -> None:
        try:
            tree = _ENVIRONMENT.parse(text)
            found = list(tree.find_all(nodes.Node))
            self._template = _ENVIRONMENT.from_string(_Meter().visit(tree).set_environment(_ENVIRONMENT))
        except TemplateSyntaxError as error:
            raise RenderError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError, ValueError) as error:
            raise RenderError(str(error)) from None
        self.num_nodes = len(found)
        self.literals = [node.data for node in found if isinstance(node, nodes.TemplateData)]
        self.literals += [node.value for node in found if isinstance(node, nodes.Const) and isinstance(node.value, str)]
        self.names = frozenset(node.name for node in found if isinstance(node, nodes.Name))
        own = {node.name for node in found if isinstance(node, nodes.Name) and node.ctx != "load"}
        own |= {node.name for node in found if isinstance(node, nodes.Macro)} | {"loop", *_ENVIRONMENT.globals}
        # A variable that is tested with `is defined` is an input, even if the template then gives it a default.
        tested = [node.node for node in found if isinstance(node, nodes.Test) and node.name.endswith("defined")]
        self.inputs = (self.names - own) | {node.name for node in tested if isinstance(node, nodes.Name)}

    def render(self, variables: Mapping[str, Any], seconds: float = budget.MAX_SECONDS, steps: float = math.inf) -> str:
        try:
            with budget.limited(seconds, steps):
                return budget.joined(self._template.generate(variables))
        except RenderError:
            raise
        except TemplateError as error:
            raise RenderError(str(error)) from None
        except Exception as error:
            raise RenderError(f"{type(error).__name__}: {error}") from None


class _Meter(NodeTransformer):
    """Jinja has no hooks for loops or for `~`, so they are rewritten as filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_metered", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Filter(nodes.List(node.nodes), "_joined", [], [], None, None).set_lineno(node.lineno)


class _GenerationTag(Extension):
    """Training templates mark the assistant's tokens with {% generation %}. It only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(budget.joined)

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=budget.printable)
        self.filters["tojson"] = _tojson
        for name in self.filters.keys() - _UNWEIGHED_FILTERS:
            self.filters[name] = _checked(name, self.filters[name])
        self.filters.update(_metered=budget.metered, _joined=budget.joined)
        self.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
        del self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        # A fast path for `message.role`. Jinja would first try getattr and catch the AttributeError.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        budget.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        name = getattr(method, "__name__", "")
        if name == "join" and len(args) == 1 and hasattr(method, "__self__"):
            args = (list(args[0]),)
            budget.check_call(name, args[0], [method.__self__])
        elif name in budget.GROWING:
            budget.check_call(name, getattr(method, "__self__", ""), [*args, *kwargs.values()])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "+" and type(left) is type(right) is str and len(left) + len(right) <= budget.SMALL_SIZE:
            return left + right
        budget.check_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, others = args[at], args[at + 1 :]
        if isinstance(subject, Iterator):
            subject = list(budget.metered(subject))
        budget.check_call(name, subject, [*others, *kwargs.values()])
        return function(*args[:at], subject, *others, **kwargs)

    return checked


def _raise_exception(message: object) -> NoReturn:
    raise RenderError(str(budget.printable(message)))


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    if indent is None and separators is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys)
    budget.check_call("indent", None, [indent])
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    return budget.joined(encoder.iterencode(value))


_ENVIRONMENT = _Environment()
