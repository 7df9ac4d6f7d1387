"""Whatever the grammar of a model's schema allows and the check passes, pydantic must read."""

import enum
import ipaddress
import random
import uuid
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from tests.support.schemas import SchemaGrammar


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"


class Fork(BaseModel, extra="forbid"):
    kind: Literal["fork"] = "fork"
    children: list[Annotated["Leaf | Fork", Field(discriminator="kind")]] = Field(max_length=2)


TYPES = {
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "tree": Fork,
    "set": set[Colour],
    "tuple": tuple[bool, Colour | None],
    "keys": dict[Colour, bool],
    "uuid keys": dict[uuid.UUID, bool],
    "short keys": dict[Annotated[str, Field(max_length=2)], bool],
    "uuid4": UUID4,
    "address": ipaddress.IPv4Address,
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_reads_every_output(name):
    adapter, rng = TypeAdapter(TYPES[name]), random.Random(0)
    grammar = SchemaGrammar(adapter.json_schema() | {"x-guidance": {"whitespace_flexible": False}})
    texts = [text for _ in range(15) if (text := grammar.sample(rng, 200))]
    assert len(set(texts)) > 2 and not grammar.compiled.notes
    for text in texts:
        adapter.validate_json(text)
