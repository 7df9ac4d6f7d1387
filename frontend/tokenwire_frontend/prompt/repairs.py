"""Ways to reshape a conversation that a template would refuse, or would render with parts missing.

A repair moves, joins or splits text, and never drops any. It reports each change through `tell`.
"""

import json
from collections.abc import Callable
from dataclasses import replace

from tokenwire_frontend.prompt.capabilities import TemplateCapabilities
from tokenwire_frontend.prompt.conversation import ROLES, Conversation, PastToolCall, Turn, function_of

Tell = Callable[[Turn, str], None]
"""Takes a turn, and the rest of a sentence that starts with its place in `messages`."""
Repair = Callable[[Conversation, TemplateCapabilities, Tell], Conversation]

_INSTRUCTIONS = ("system", "developer")
_FILLER = " "  # some templates refuse an empty message


def wrap_broken_arguments(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """A call that was cut off comes back as history. A template that needs an object gets its text inside one."""
    if able.string_arguments or not able.calls:
        return conversation

    def wrapped(turn: Turn, call: PastToolCall) -> PastToolCall:
        if call.arguments is not None:
            return call
        tell(turn, 'has a call whose arguments are not a JSON object, so they were given as {"raw_arguments": TEXT}')
        arguments = {"raw_arguments": call.text}
        return replace(call, text=json.dumps(arguments, ensure_ascii=False), arguments=arguments)

    turns = [
        replace(turn, calls=[wrapped(turn, call) for call in turn.calls]) if turn.calls else turn
        for turn in conversation.turns
    ]
    return replace(conversation, turns=turns)


def _complete_tools(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """Writes out the defaults of optional keys. The meaning is the same, so there is nothing to tell."""
    tools = []
    for tool in conversation.tools:
        function = dict(function_of(tool))
        function.setdefault("description", "")
        function.setdefault("parameters", {"type": "object", "properties": {}})
        tools.append(tool | {"function": function} if "function" in tool else function)
    return replace(conversation, tools=tools)


def _unknown_roles_as_user(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if turn.role not in ROLES:
            tell(turn, f"became a user message: the chat template has no role {turn.role}")
            turn = replace(turn, role="user", call_id=None)
        turns.append(turn)
    return replace(conversation, turns=turns)


def _join_leading_instructions(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    count = _count_leading_instructions(conversation)
    if count < 2:
        return conversation
    first, *others = conversation.turns[:count]
    for turn in others:
        tell(turn, "was merged into the first system message: the chat template takes only one")
    return replace(conversation, turns=[replace(_joined(first, *others), role="system"), *conversation.turns[count:]])


def _later_instructions_as_user(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """The text stays where it is in the conversation, which keeps its meaning and the cached prefix before it."""
    count = _count_leading_instructions(conversation)
    groups, was_moved = [[turn] for turn in conversation.turns[:count]], False
    for turn in conversation.turns[count:]:
        moves = turn.role in _INSTRUCTIONS
        if moves:
            tell(turn, "became user text: the chat template takes a system message only at the start")
            turn = replace(turn, role="user")
        if (moves or was_moved) and turn.role == groups[-1][0].role == "user":
            groups[-1].append(turn)
        else:
            groups.append([turn])
        was_moved = moves
    return replace(conversation, turns=[_joined(*group) for group in groups])


def _system_into_user(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    system, *turns = conversation.turns
    if system.role not in _INSTRUCTIONS or (able.system and not able.system_goes_last):
        return conversation
    tell(system, "was put at the start of a user message: the chat template has no place of its own for it")
    users = [at for at, turn in enumerate(turns) if turn.role == "user"]
    if not users:
        return replace(conversation, turns=[replace(system, role="user"), *turns])
    at = users[-1 if able.system_goes_last else 0]
    first, *others = turns[at].parts
    turns[at] = replace(turns[at], parts=["\n".join(system.parts) + f"\n\n{first}", *others])
    return replace(conversation, turns=turns)


def _names_into_ids(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """For a format whose ids name the function, where a client or another model made up the ids."""
    turns, new_ids, count = [], dict[str | None, str](), 0
    for turn in conversation.turns:
        calls = []
        for call in turn.calls:
            id = able.tool_format.id_with_name(call.id, call.name, count) if able.tool_format else call.id
            if id != call.id:
                tell(turn, "had a call's id replaced: the chat template shows a function's name only in the id")
            calls.append(replace(call, id=id))
            new_ids[call.id], count = id, count + 1
        turns.append(replace(turn, calls=calls or turn.calls, call_id=new_ids.get(turn.call_id, turn.call_id)))
    return replace(conversation, turns=turns)


def _one_call_per_message(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """Each call gets a message of its own, followed by its result."""
    if able.parallel_calls:
        return conversation
    given, turns, at = conversation.turns, [], 0
    while at < len(given):
        turn, at = given[at], at + 1
        if len(turn.calls) < 2:
            turns.append(turn)
            continue
        tell(turn, "was split into one message for each call: the chat template takes one call at a time")
        end = next((end for end in range(at, len(given)) if given[end].role != "tool"), len(given))
        results, at = given[at:end], end
        if len({call.id for call in turn.calls}) == len(turn.calls):
            order = {call.id: rank for rank, call in enumerate(turn.calls)}
            results = sorted(results, key=lambda result: order.get(result.call_id or "", len(order)))
        for rank, call in enumerate(turn.calls):
            turns.append(replace(turn, calls=[call]) if rank == 0 else Turn(turn.index, "assistant", (), calls=[call]))
            turns += results[rank : rank + 1]
        turns += results[len(turn.calls) :]
    return replace(conversation, turns=turns)


def _text_before_calls(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if turn.calls and "".join(turn.parts).strip():
            tell(turn, "was split into its text and its calls: the chat template takes only one or the other")
            turns += [replace(turn, calls=(), reasoning=None), replace(turn, parts=())]
        else:
            turns.append(turn)
    return replace(conversation, turns=turns)


def _tool_use_as_text(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if turn.calls:
            tell(turn, "had its calls written as text: the chat template cannot render them")
            written = (f'{{"name": {json.dumps(call.name)}, "arguments": {call.text}}}' for call in turn.calls)
            turn = replace(turn, parts=["\n".join([*filter(None, turn.parts), *written])], calls=())
        elif turn.role == "tool":
            tell(turn, "became a user message: the chat template cannot render it as a tool's result")
            turn = Turn(turn.index, "user", turn.parts)
        turns.append(turn)
    return replace(conversation, turns=turns)


def _fill_empty_messages(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if not turn.calls and not any(turn.parts):
            tell(turn, "was given a space as its content: the chat template refuses an empty message")
            turn = replace(turn, parts=[_FILLER])
        turns.append(turn)
    return replace(conversation, turns=turns)


def _alternate_roles(conversation: Conversation, able: TemplateCapabilities, tell: Tell) -> Conversation:
    """Makes the text messages go user, assistant, user... Templates that demand this do not count calls or results."""
    groups: list[list[Turn]] = []
    previous = "assistant"  # the role of the last text message
    for turn in conversation.turns:
        is_text = turn.role in ("user", "assistant") and not turn.calls
        if is_text and groups and groups[-1][0].role == turn.role and not groups[-1][0].calls:
            tell(turn, "was merged into the message before it: the chat template needs roles to alternate")
            groups[-1].append(turn)
            continue
        opens_with_call = turn.calls and (not groups or groups[-1][0].role in _INSTRUCTIONS)
        if (is_text and turn.role == previous) or opens_with_call:
            previous = "assistant" if turn.role == "user" else "user"
            tell(turn, f"now follows an empty {previous} message: the chat template needs roles to alternate")
            groups.append([Turn(turn.index, previous, [_FILLER])])
        groups.append([turn])
        previous = turn.role if is_text else previous
    return replace(conversation, turns=[_joined(*group) for group in groups])


REPAIRS: tuple[Repair, ...] = (
    _complete_tools,
    _unknown_roles_as_user,
    _join_leading_instructions,
    _later_instructions_as_user,
    _system_into_user,
    _names_into_ids,
    _one_call_per_message,
    _text_before_calls,
    _tool_use_as_text,
    _fill_empty_messages,
    _alternate_roles,
)
"""In the order that they apply. One that has nothing to do returns an equal conversation."""


def _count_leading_instructions(conversation: Conversation) -> int:
    turns = conversation.turns
    return next((at for at, turn in enumerate(turns) if turn.role not in _INSTRUCTIONS), len(turns))


def _joined(*turns: Turn) -> Turn:
    if len(turns) == 1:
        return turns[0]
    text = "\n\n".join("\n".join(turn.parts) for turn in turns)
    reasoning = "\n\n".join(turn.reasoning for turn in turns if turn.reasoning)
    return replace(turns[0], parts=[text], reasoning=reasoning or None)
