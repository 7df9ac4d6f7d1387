"""Fits a request's template variables to those that its template reads."""

from typing import Any

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.sandbox import SandboxedTemplate

THINKING_SWITCHES = ("enable_thinking", "thinking")
_NO_EFFORT = ("none", "off", "false", "disable", "disabled")


def with_mapped_effort(given: dict[str, Any], effort_map: dict[str, str] | None) -> dict[str, Any]:
    effort = given.get("reasoning_effort")
    if effort_map and isinstance(effort, str) and effort in effort_map:
        return given | {"reasoning_effort": effort_map[effort]}
    return given


def fit_variables(given: dict[str, Any], program: SandboxedTemplate, notes: Notes) -> dict[str, Any]:
    """Turns `reasoning_effort` into the template's own switch for thinking, and tells of variables that it ignores."""
    variables, read = dict(given), program.names
    switch = next((name for name in THINKING_SWITCHES if name in program.inputs), None)
    effort = given.get("reasoning_effort")
    if switch and switch not in given and effort in _NO_EFFORT:
        variables[switch] = False
        read |= {"reasoning_effort"}
    elif switch and switch not in given and effort and "reasoning_effort" not in read:
        variables[switch] = bool(variables.pop("reasoning_effort"))
        message = f"reasoning_effort became {switch}: true, since the chat template has no levels of effort"
        notes.add(NoteKind.ADAPTED_VALUE, "reasoning_effort", message)
    # A request may set both switches, so as to suit any template. That counts as one setting.
    if given.get("enable_thinking") == given.get("thinking"):
        read |= set(THINKING_SWITCHES) if switch else {"thinking"}
    for name, value in variables.items():
        if name in read or value is None:
            continue
        if name == "documents" and value:
            message = "the chat template would drop documents: put them in a message, or use another --chat-template"
            raise RequestError(message, field=name)
        field = name if name == "reasoning_effort" else f"chat_template_kwargs.{name[:64]}"
        notes.add(NoteKind.IGNORED_FIELD, field, f"{field} was left out: the chat template does not read it")
    return variables
