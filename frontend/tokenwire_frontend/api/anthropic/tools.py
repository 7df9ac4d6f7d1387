"""The tools that the model sees, which a Messages conversation can change as it goes."""

from typing import Any

from tokenwire._common.json_reader import JsonReader, refuse, shown
from tokenwire._common.messages import spaced_json
from tokenwire_frontend.api.agents.transcript import Transcript, read_typed
from tokenwire_frontend.api.anthropic import bodies

_CHANGED = dict.fromkeys(("tool_reference", "tool_definition"), bodies.ChangedTool)
_ADVICE = "this server has no built-in tools. Declare it with a name and an input_schema, and run it in your client"


class ToolCatalog:
    """A tool with `defer_loading` stays out of the prompt until the conversation refers to it."""

    def __init__(self, reader: JsonReader, values: list[dict[str, Any]]) -> None:
        self._reader = reader
        self._tools: dict[str, tuple[str, bodies.ClientTool]] = {}
        self._loaded: set[str] = set()
        self._removed: set[str] = set()
        self._loads_all = False
        for at, value in enumerate(values):
            path = f"tools[{at}]"
            if str(value.get("type")).startswith("tool_search_tool"):
                reader.leave_out(path, "this server does not search for tools, so the model sees all of them")
                self._loads_all = True
                continue
            tool = self._read(value, path)
            if tool.name in self._tools:
                refuse(path, f"has the same name as an earlier tool, {shown(tool.name)}")
            self._tools[tool.name] = path, tool

    def load(self, name: str) -> None:
        self._loaded.add(name)

    def change(self, block: bodies.ToolAdditionBlock | bodies.ToolRemovalBlock, path: str) -> None:
        path = f"{path}.tool"
        changed = read_typed(self._reader, block.tool, path, _CHANGED, {}, "give a tool_reference or a tool_definition")
        name = changed.name
        if changed.definition is not None:
            tool = self._read(changed.definition, f"{path}.definition")
            name, self._tools[tool.name] = tool.name, (f"{path}.definition", tool)
        if isinstance(block, bodies.ToolRemovalBlock):
            self._removed.add(name)
        elif name in self._tools:
            self._removed.discard(name)
            self.load(name)
        else:
            refuse(f"{path}.name", f"is {shown(name)}, which is not among the tools")

    def add_to(self, transcript: Transcript) -> None:
        for name, (path, tool) in self._tools.items():
            if name not in self._removed and (self._loads_all or name in self._loaded or not tool.defer_loading):
                transcript.add_tool(path, name, _description(tool, path), tool.input_schema, tool.strict)

    def _read(self, value: dict[str, Any], path: str) -> bodies.ClientTool:
        return read_typed(self._reader, value, path, {"custom": bodies.ClientTool}, {}, _ADVICE)


def _description(tool: bodies.ClientTool, path: str) -> str | None:
    examples = [f"Example input: {spaced_json(example, path)}" for example in tool.input_examples]
    return "\n".join(filter(None, [tool.description, *examples])) if examples else tool.description
