"""Fits a request's template variables to those that its template reads."""

from typing import Any

from tokenwire._common.notes import NoteKind, Notes
from tokenwire.errors import RequestError
from tokenwire_frontend.prompt.sandbox import SandboxedTemplate

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_NO_EFFORT = ("none", "off", "disable", "disabled")


def fit_variables(given: dict[str, Any], program: SandboxedTemplate, notes: Notes) -> dict[str, Any]:
    """Clients turn reasoning on and off in three ways. Each is translated to the switch that the template reads."""
    variables, read = dict(given), program.names
    switch = next((name for name in _THINKING_SWITCHES if name in program.inputs), None)
    effort = given.get("reasoning_effort")
    if switch and switch not in given:
        if other := next((name for name in _THINKING_SWITCHES if name in given), None):
            variables[switch] = variables.pop(other)
        elif effort in _NO_EFFORT:
            variables[switch] = False
            if "reasoning_effort" not in read:
                del variables["reasoning_effort"]
        elif effort and "reasoning_effort" not in read:
            variables[switch] = bool(variables.pop("reasoning_effort"))
            message = f"reasoning_effort became {switch}: true, since the chat template has no levels of effort"
            notes.add(NoteKind.ADAPTED_VALUE, "reasoning_effort", message)
    for name, value in variables.items():
        if name in read or value is None:
            continue
        if name == "documents" and value:
            message = "the chat template would drop documents: put them in a message, or use another --chat-template"
            raise RequestError(message, field=name)
        field = name if name == "reasoning_effort" else f"chat_template_kwargs.{name[:64]}"
        notes.add(NoteKind.IGNORED_FIELD, field, f"{field} was left out: the chat template does not read it")
    return variables
