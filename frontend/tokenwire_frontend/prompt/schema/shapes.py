"""A schema reduced to what a grammar can follow: at each place in the output, a choice of scalars, arrays and objects.

Shapes form a graph, with cycles where the schema is recursive.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenwire_frontend.prompt.schema.regular import ANY_TEXT, Expression


@dataclass(eq=False)
class Shape:
    path: str
    options: list["Option"] = field(default_factory=list)
    is_any: bool = False
    possible: bool = False
    """Some value fits it. `prune` finds this out."""


@dataclass(eq=False)
class ScalarOption:
    type: str
    keywords: dict[str, Any] = field(default_factory=dict)
    """Those that llguidance enforces exactly."""
    values: list[Any] | None = None
    """Set if it allows only these."""
    lexeme: str | None = None
    """A Lark terminal for its JSON text, where keywords cannot say it."""


@dataclass(eq=False)
class ArrayOption:
    prefix: list[Shape]
    rest: Shape
    low: int
    high: int | None
    unique_in: str | None
    """The path of its `uniqueItems`, if it has one."""

    def item(self, index: int) -> Shape:
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(eq=False)
class ObjectOption:
    properties: dict[str, Shape]
    required: set[str]
    others: list[tuple[Expression, Shape]]
    """The names that are not in `properties`, and the values that go with them."""
    low: int
    high: int | None
    only_open_by_default: bool
    """No keyword mentions other names. Some tool formats then write only the listed ones."""


Option = ScalarOption | ArrayOption | ObjectOption


def children(option: Option) -> list[Shape]:
    if isinstance(option, ArrayOption):
        return [*option.prefix, option.rest]
    if isinstance(option, ObjectOption):
        return [*option.properties.values(), *(shape for _, shape in option.others)]
    return []


def needs(option: Option) -> list[Shape]:
    """The shapes that every value of this option holds."""
    if isinstance(option, ArrayOption):
        return [option.item(index) for index in range(min(option.low, len(option.prefix) + 1))]
    if isinstance(option, ObjectOption):
        return [shape for name, shape in option.properties.items() if name in option.required]
    return []


def prune(shapes: Iterable[Shape]) -> None:
    """Marks the shapes that some value fits, and takes all others out of them: a grammar must have no dead end."""
    shapes = list(shapes)
    waiting: defaultdict[Shape, list[tuple[Shape, Option]]] = defaultdict(list)
    missing: dict[Option, set[Shape]] = {}
    found = [shape for shape in shapes if shape.is_any]
    for shape in shapes:
        for option in shape.options:
            missing[option] = set(needs(option))
            for child in set(children(option)):
                waiting[child].append((shape, option))
            if _is_possible(option):
                found.append(shape)
    while found:
        if not (shape := found.pop()).possible:
            shape.possible = True
            for parent, option in waiting[shape]:
                missing[option].discard(shape)
                if not missing[option] and not parent.possible and _is_possible(option):
                    missing[option].add(parent)  # so that it is not tested again
                    found.append(parent)
    for shape in shapes:
        if shape.possible:
            shape.options = [option for option in shape.options if _is_possible(option)]


def _is_possible(option: Option) -> bool:
    if not all(shape.possible for shape in needs(option)):
        return False
    if not isinstance(option, ObjectOption) or any(shape.possible for _, shape in option.others):
        return True
    return sum(shape.possible for shape in option.properties.values()) >= option.low


def fault_in(shape: Shape) -> str:
    """The path of a part that makes this shape impossible."""
    seen = set()
    while shape not in seen and shape.options:
        seen.add(shape)
        shape = next((each for each in needs(shape.options[0]) if not each.possible), shape)
    return shape.path


def are_disjoint(one: Option, other: Option, spend: Callable[[], bool], depth: int = 4) -> bool:
    """True only if no value fits both. It gives up once `spend` returns False."""

    def apart(first: Shape | None, second: Shape | None) -> bool:
        if first is None or second is None:
            return False
        if not first.possible or not second.possible:
            return True
        if first.is_any or second.is_any or first is second or not depth:
            return False
        return all(are_disjoint(a, b, spend, depth - 1) for a in first.options for b in second.options)

    if not spend():
        return False
    if isinstance(one, ScalarOption) and isinstance(other, ScalarOption):
        if one.type != other.type and {one.type, other.type} != {"integer", "number"}:
            return True
        return one.values is not None and other.values is not None and set(one.values).isdisjoint(other.values)
    if isinstance(one, ArrayOption) and isinstance(other, ArrayOption):
        least = max(one.low, other.low)
        if any(high is not None and high < least for high in (one.high, other.high)):
            return True
        return any(apart(one.item(index), other.item(index)) for index in range(min(least, 4)))
    if isinstance(one, ObjectOption) and isinstance(other, ObjectOption):
        names = (name for each in (one, other) for name in each.properties if name in each.required)
        return any(spend() and apart(_value_of(one, name), _value_of(other, name)) for name in names)
    return True


def _value_of(option: ObjectOption, name: str) -> Shape | None:
    if name in option.properties:
        return option.properties[name]
    if not any(shape.possible for _, shape in option.others):
        return Shape("")
    return option.others[0][1] if option.others[0][0] is ANY_TEXT and len(option.others) == 1 else None
