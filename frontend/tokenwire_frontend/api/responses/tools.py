"""This API's kinds of tools, each shown to the model as a plain function.

A custom tool is a function with the one argument `input`. A tool in a namespace is the function `NAMESPACE__NAME`. A
client's tool search is the function `tool_search`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tokenwire._common.json_reader import JsonObject, refuse, shown
from tokenwire._common.notes import NoteKind
from tokenwire_frontend.api.agents.transcript import Json, Transcript, read_typed
from tokenwire_frontend.api.responses import bodies

TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"

_IN_NAMESPACE: Mapping[str, type[bodies.ToolDeclaration]] = {
    "function": bodies.FunctionTool,
    "custom": bodies.CustomTool,
}
_TOOLS: Mapping[str, type[bodies.ToolDeclaration]] = {
    **_IN_NAMESPACE,
    "namespace": bodies.NamespaceTool,
    TOOL_SEARCH: bodies.ToolSearchTool,
}
_CHOSEN = dict.fromkeys(("function", "custom", TOOL_SEARCH), bodies.ChosenTool)
_CHOICES: Mapping[str, type[JsonObject]] = {**_CHOSEN, "allowed_tools": bodies.AllowedToolsChoice}
_ADVICE = 'this server has no hosted or built-in tools. Declare it with "type": "function", and run it in your client'
_WHY_NOT = {
    "web_search": f'{_ADVICE}. In Codex, set web_search = "disabled"',
    "mcp": "connect to the MCP server in your client, and declare its tools as functions",
}


@dataclass(frozen=True)
class CallTarget:
    """What the client declared, for a function that the model sees."""

    item_type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    name: str
    namespace: str = ""


def function_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def flat_tool(tool: Json) -> Json:
    """Some clients send a function in a chat's form, inside `function`."""
    return {"type": "function", **tool["function"]} if isinstance(tool.get("function"), dict) else tool


class ToolTable:
    def __init__(self, transcript: Transcript, values: list[Json]) -> None:
        self._transcript, self._reader = transcript, transcript.reader
        self.targets: dict[str, CallTarget] = {}
        """By the function's name."""
        self._in_namespaces: dict[str, list[str]] = {}
        """The functions that a client may mean by `NAME` or `NAMESPACE.NAME`."""
        self._defers = any(tool.get("type") == TOOL_SEARCH and tool.get("execution") == "client" for tool in values)
        for at, value in enumerate(values):
            self._add(value, f"tools[{at}]", loaded=False)

    def load(self, values: list[Json], path: str) -> list[str]:
        """Adds tools that an input item brings. Returns their functions' names."""
        return [name for at, value in enumerate(values) for name in self._add(value, f"{path}[{at}]", loaded=True)]

    def chat_tool_choice(self, given: str | Json | None) -> Any:
        if not isinstance(given, dict):
            return given
        choice = read_typed(self._reader, flat_tool(given), "tool_choice", _CHOICES, {}, _ADVICE)
        if not isinstance(choice, bodies.AllowedToolsChoice):
            return self._chosen(given, "tool_choice")
        tools = [self._chosen(tool, f"tool_choice.tools[{at}]") for at, tool in enumerate(choice.tools)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}

    def _chosen(self, value: Json, path: str) -> Json:
        """A name alone also finds a tool in a namespace, if only one has it."""
        chosen = read_typed(self._reader, flat_tool(value), path, _CHOSEN, {}, _ADVICE)
        name = TOOL_SEARCH if value.get("type") == TOOL_SEARCH else function_name(chosen.namespace, chosen.name)
        if not name:
            refuse(f"{path}.name", "is required: the name of one of the tools")
        if name not in self.targets:
            inside = self._in_namespaces.get(name, [])
            name = inside[0] if len(inside) == 1 else name
        return {"type": "function", "name": name}

    def _add(self, value: Json, path: str, *, loaded: bool) -> list[str]:
        # Codex offers a search that may not reach the web, whether or not its user asked for one.
        if value.get("type") == "web_search" and value.get("external_web_access") is False:
            self._reader.leave_out(path, "this server has no index of the web")
            return []
        tool = read_typed(self._reader, flat_tool(value), path, _TOOLS, _WHY_NOT, _ADVICE)
        if not isinstance(tool, bodies.NamespaceTool):
            return self._add_function(tool, path, "", loaded=loaded)
        names: list[str] = []
        first = len(self._transcript.tools)
        for at, inner in enumerate(tool.tools):
            inner_path = f"{path}.tools[{at}]"
            member = read_typed(self._reader, inner, inner_path, _IN_NAMESPACE, {}, "give a function or a custom tool")
            names += self._add_function(member, inner_path, tool.name, loaded=loaded)
        if tool.description and len(self._transcript.tools) > first:  # the model reads it once, before the first tool
            function = self._transcript.tools[first]["function"]
            function["description"] = _paragraphs(tool.description, function.get("description"))
        return names

    def _add_function(self, tool: bodies.ToolDeclaration, path: str, namespace: str, *, loaded: bool) -> list[str]:
        description, strict = tool.description, None
        if isinstance(tool, bodies.ToolSearchTool):
            if tool.execution == "server":
                self._reader.leave_out(path, "this server does not search for tools, so the model sees all of them")
                return []
            target, schema = CallTarget("tool_search_call", TOOL_SEARCH), tool.parameters
        else:
            assert isinstance(tool, bodies.FunctionTool | bodies.CustomTool)
            if tool.defer_loading and self._defers and not loaded:
                return []
            if isinstance(tool, bodies.FunctionTool):
                target, schema, strict = CallTarget("function_call", tool.name, namespace), tool.parameters, tool.strict
            else:
                target, schema = CallTarget("custom_tool_call", tool.name, namespace), self._custom_schema(tool, path)
        name = function_name(namespace, target.name)
        if name not in self.targets:
            self.targets[name] = target
            for alias in (target.name, f"{namespace}.{target.name}") if namespace else ():
                self._in_namespaces.setdefault(alias, []).append(name)
            self._transcript.add_tool(path, name, description, schema, strict)
        elif not loaded or self.targets[name] != target:
            refuse(path, f"has the same name as an earlier tool, {shown(name)}")
        return [name]

    def _custom_schema(self, tool: bodies.CustomTool, path: str) -> Json:
        about = "The tool's whole input, as plain text."
        if tool.format.type == "grammar":
            about = _paragraphs(about, f"It must match this {tool.format.syntax} grammar:", tool.format.definition)
            message = f"{path}.format is shown to the model, and is not enforced"
            self._reader.notes.add(NoteKind.ADAPTED_SCHEMA, f"{path}.format", message)
        properties = {CUSTOM_INPUT: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
