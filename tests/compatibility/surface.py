"""Describes what is public as `{section: {subject: [fact, ...]}}`. A later release may add facts, and lose none.

To take a new release's snapshot, serve any model with that release, and run with its Python:

    python -P tests/compatibility/surface.py http://127.0.0.1:8000 > tests/compatibility/release_N.json
"""

import argparse
import dataclasses
import enum
import importlib
import inspect
import json
import sys
import typing
import urllib.request

from google.protobuf import descriptor_pb2
from prometheus_client.parser import text_string_to_metric_families

from tokenwire._common.flags import read_flags
from tokenwire.cli import COMMANDS

MODULES = ("tokenwire.client", "tokenwire.errors", "tokenwire_backend.logits_processor")
PROTOS = ("tokenwire.v1.inference_pb2", "tokenwire.kserve.inference_pb2")
_SPECIAL_METHODS = [f"__{name}__" for name in ("init", "call", "iter", "next", "enter", "exit")]
_SPECIAL_METHODS += ["__aiter__", "__anext__", "__aenter__", "__aexit__"]


def python_names():
    found = {"tokenwire": ["__version__"] if hasattr(importlib.import_module("tokenwire"), "__version__") else []}
    for module in map(importlib.import_module, MODULES):
        names = {name: value for name, value in vars(module).items() if not name.startswith("_") and _is_ours(value)}
        found[module.__name__] = sorted(names)
        for name, value in names.items():
            if inspect.isclass(value):
                found |= _class_facts(f"{module.__name__}.{name}", value)
    return found


def _is_ours(value):
    """Leaves out what a module imports from other projects. A type alias is ours."""
    origin = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return origin.startswith("tokenwire") or typing.get_origin(value) is not None


def _class_facts(path, cls):
    if issubclass(cls, enum.Enum):
        return {path: [f"{member.name}={member.value}" for member in cls]}
    if typing.is_typeddict(cls):
        return {path: list(cls.__annotations__)}
    found = {path: [f"is {base.__name__}" for base in cls.__mro__[:-1] if not base.__name__.startswith("_")]}
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") or name in _SPECIAL_METHODS:
            found[f"{path}.{name}"] = _signature_facts(method)
    return found


def _signature_facts(function):
    parameters = list(inspect.signature(function).parameters.values())
    variadic = {inspect.Parameter.VAR_POSITIONAL: "*args", inspect.Parameter.VAR_KEYWORD: "**kwargs"}
    required = [each.name for each in parameters if each.default is each.empty and each.kind not in variadic]
    facts = [f"{'async' if inspect.iscoroutinefunction(function) else 'def'}({', '.join(required)})"]
    for position, each in enumerate(parameters):
        if each.kind in variadic:
            facts.append(variadic[each.kind])
        elif each.default is not each.empty:
            place = "" if each.kind is each.KEYWORD_ONLY else f"{position}: "
            facts.append(f"{place}{each.name}={each.default!r}")
    return facts


def flags():
    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"tokenwire.cli.{command}").configure(parser)
        found |= _parser_facts(command, parser)
    return found


def _parser_facts(command, parser):
    """Each flag, with `=` if it takes a value and `=...` if it takes several, and each value of a fixed set."""
    found = {command: []}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                found |= _parser_facts(f"{command} {name}", subparser)
            continue
        choices = action.choices or (action.metavar.split("|") if "|" in (action.metavar or "") else [])
        values = [""] if action.nargs == 0 else ["=", "=..."] if action.nargs in ("+", "*") else ["="]
        values += [f"={choice}" for choice in choices]
        found[command] += [name + value for name in action.option_strings for value in values]
    return found


class _RecordingEnvironment(dict):
    def get(self, name, default=None):
        self[name] = None
        return default


def variables():
    """The variables that each command looks up for its flags."""
    found = {}
    for command in COMMANDS:
        module, environment = importlib.import_module(f"tokenwire.cli.{command}"), _RecordingEnvironment()
        for options in vars(module).values():
            if inspect.isclass(options) and dataclasses.is_dataclass(options) and options.__name__.endswith("Options"):
                read_flags(argparse.Namespace(), options, environment)
        found[command] = sorted(environment)
    return found


def grpc():
    found = {}
    for module in map(importlib.import_module, PROTOS):
        proto = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for service in proto.service:
            found[f"{proto.package}.{service.name}"] = [
                f"{rpc.name}({'stream ' * rpc.client_streaming}{_short(rpc.input_type)}) "
                f"{'stream ' * rpc.server_streaming}{_short(rpc.output_type)}"
                for rpc in service.method
            ]
        found |= _message_facts(proto.package, proto.message_type, proto.enum_type)
    return found


def _message_facts(scope, messages, enums):
    found = {f"{scope}.{each.name}": [f"{value.name}={value.number}" for value in each.value] for each in enums}
    for message in messages:
        found[f"{scope}.{message.name}"] = [_field_fact(field) for field in message.field]
        found |= _message_facts(f"{scope}.{message.name}", message.nested_type, message.enum_type)
    return found


def _field_fact(field):
    label = "repeated " if field.label == field.LABEL_REPEATED else "optional " if field.proto3_optional else ""
    kind = _short(field.type_name) or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    return f"{label}{kind} {field.name}={field.number}"


def _short(type_name):
    return type_name.rpartition(".")[2]


def metrics(url):
    """Each family's type and label names. A counter's label values are fixed sets, so they are public too."""
    with urllib.request.urlopen(f"{url}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    found = {}
    for family in families:
        labels = {
            f"{name}={value}" if family.type == "counter" else name
            for sample in family.samples
            for name, value in sample.labels.items()
        }
        found[family.name] = [family.type, *sorted(labels)]
    return found


def main(url):
    sections = {each.__name__: each() for each in (python_names, flags, variables, grpc)} | {"metrics": metrics(url)}
    blocks = []
    for name, section in sections.items():  # a subject on each line
        lines = ",\n".join(f"  {json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in section.items())
        blocks.append(f' "{name}": {{\n{lines}\n }}')
    print("{\n" + ",\n".join(blocks) + "\n}")


if __name__ == "__main__":
    main(sys.argv[1])
