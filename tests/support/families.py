"""A small chat template and tokenizer for each family of tool syntax, and ways to script a model's replies."""

import dataclasses
import functools
import json

from tokenizers import AddedToken, Tokenizer

from tests.support.text import bytewise, call, calling, ids_of, play, prepare, served, small_files, user
from tokenwire.backend.v1 import engine_pb2

_SKELETON = """
{%- for tool in tools or [] %}<|open|>{{ tool | tojson }}<|close|>{% endfor %}
{%- for message in messages %}
{%- if message.role == 'assistant' %}<|assistant|>TURN{% else %}<|user|>{{ message.content }}{% endif %}<|close|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}"""
_GEMMA_VALUE = """
{%- macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{{ '{' }}
{%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_PYTHON_VALUE = """
{%- macro value(v) %}{% if v is string %}{{ v | tojson }}
{%- elif v is mapping %}{{ '{' }}
{%- for k, x in v.items() %}{{ k | tojson }}: {{ value(x) }}{{ ', ' if not loop.last }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ', ' if not loop.last }}{% endfor %}]
{%- else %}{{ v }}{% endif %}{% endmacro %}"""
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_TEXT_OR_JSON = "{{ v if v is string else v | tojson }}"
_PRINTED = "{{ v | tojson if v is iterable and v is not string else v }}"


def _each_argument(text):
    return "{% for k, v in c.function.arguments.items() %}" + text + "{% endfor %}"


def _template(one_call, *, between="", before="", after="", reasoning="<think>%s</think>", macros="", text="%s"):
    """`one_call` is the Jinja of a call `c`. Newlines are written as expressions, which no block trims."""
    turn = "{% if message.reasoning_content %}" + reasoning % "{{ message.reasoning_content }}" + "{% endif %}"
    turn += "{% if message.content %}" + text % "{{ message.content }}" + "{% endif %}"
    calls = "{% for c in message.tool_calls %}{% if not loop.first %}" + between + "{% endif %}" + one_call
    turn += "{% if message.tool_calls %}" + before + calls + "{% endfor %}" + after + "{% endif %}"
    return macros + _SKELETON.replace("TURN", turn.replace("\n", "{{ '\\n' }}"))


def _dsml(block):
    string = "{{ (v is string) | tojson }}"
    argument = f'<｜DSML｜parameter name="{{{{ k }}}}" string="{string}">{_TEXT_OR_JSON}</｜DSML｜parameter>\n'
    one_call = f'<｜DSML｜invoke name="{_NAME}">\n{_each_argument(argument)}</｜DSML｜invoke>\n'
    return _template(one_call, before=f"<｜DSML｜{block}>\n", after=f"</｜DSML｜{block}>")


def _glm(gap):
    argument = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{_TEXT_OR_JSON}</arg_value>{gap}"
    return _template(f"<tool_call>{_NAME}{gap}{_each_argument(argument)}</tool_call>", between=gap)


def _xml(tag, value, **options):
    arguments = _each_argument(f"<parameter={{{{ k }}}}>{value}</parameter>\n")
    return _template(f"<{tag}>\n<function={_NAME}>\n{arguments}</function>\n</{tag}>", between="\n", **options)


def _python(before, between, after):
    arguments = _each_argument("{{ k }}={{ value(v) }}{{ ', ' if not loop.last }}")
    return _template(f"{_NAME}({arguments})", before=before, between=between, after=after, macros=_PYTHON_VALUE)


_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
_MINIMAX_ARGUMENT = '<parameter name="{{ k }}">' + _TEXT_OR_JSON + "</parameter>\n"
TEMPLATES = {
    "qwen3_coder": _xml("tool_call", f"\n{_PRINTED}\n"),
    "seed_oss": _xml("seed:tool_call", _TEXT_OR_JSON, reasoning="<seed:think>%s</seed:think>"),
    "glm45": _glm("\n"),
    "glm47": _glm(""),
    "minimax_m2": _template(
        f'<invoke name="{_NAME}">\n{_each_argument(_MINIMAX_ARGUMENT)}</invoke>\n',
        before="<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "deepseek_v3": _template(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json\n{_JSON}\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek_v31": _template(f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>", **_DEEPSEEK),
    "deepseek_v32": _dsml("function_calls"),
    "deepseek_v4": _dsml("tool_calls"),
    "kimi_k2": _template(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "openai": _template(
        f" to=functions.{_NAME}<|channel|>commentary json<|message|>{_JSON}<|call|>",
        between="<|start|>assistant",
        reasoning="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        text="<|channel|>final<|message|>%s",
    ),
    "gemma4": _template(
        f"<|tool_call>call:{_NAME}{{{{ value(c.function.arguments) }}}}<tool_call|>",
        reasoning="<|channel>thought\n%s\n<channel|>",
        macros=_GEMMA_VALUE,
    ),
    "pythonic": _python("[", ", ", "]"),
    "lfm2": _python("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "olmo3": _python("<function_calls>", "\n", "</function_calls>"),
}
"""By the first of each format's parser names."""

TAGGED = ("qwen3_coder", "seed_oss", "glm45", "glm47", "minimax_m2", "deepseek_v32", "deepseek_v4")
PYTHONIC = ("pythonic", "lfm2", "olmo3")

# Markup that is one token in the published tokenizers.
_TOKENS = """
<arg_key> </arg_key> <arg_value> </arg_value> <minimax:tool_call> </minimax:tool_call> <seed:tool_call>
</seed:tool_call> <seed:think> </seed:think> <function_calls> </function_calls>
"""
_SPECIAL_TOKENS = """
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
<|tool_call_argument_begin|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>
<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_call_start|> <|python_start|> <|python_end|>
"""


@functools.cache
def files(with_tokens=True):
    """Without those tokens, a model spells its markup with ordinary ones."""
    plain = small_files()
    tokenizer = Tokenizer.from_str(plain.tokenizer_json)
    if with_tokens:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in _TOKENS.split()])
        tokenizer.add_special_tokens(_SPECIAL_TOKENS.split())
    return dataclasses.replace(plain, tokenizer_json=tokenizer.to_str())


@functools.cache
def family(name, with_tokens=True, **options):
    """`name` is a key of TEMPLATES, or a template's text."""
    return served(
        dataclasses.replace(files(with_tokens), chat_templates={"default": TEMPLATES.get(name, name)}), **options
    )


def tool(name, properties, required=(), **keywords):
    parameters = {"type": "object", "properties": properties, "required": list(required), **keywords}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def written(model, tools, *calls, **message):
    """What the template writes for calls, each a name, its arguments and perhaps its id. That is a model's reply."""
    past = [
        call(json.dumps(arguments), id[0] if id else f"functions.{name}:{at}", name)
        for at, (name, arguments, *id) in enumerate(calls)
    ]
    prompt = prepare(model, user("Hi"), tools=tools).prompt
    whole = prepare(model, user("Hi"), calling(*past) | message, tools=tools, add_generation_prompt=False).prompt
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("<|close|>")


def summary(choice):
    return choice.reasoning_content, choice.text, [(each.name, each.arguments) for each in choice.tool_calls]


def parsed_calls(choice):
    return [(each.name, json.loads(each.arguments)) for each in choice.tool_calls]


def reply(model, prepared, text):
    """The choice for a text that ends with EOS, having checked that a token for each byte gives the same."""
    eos = model.info.eos_token_ids[0]
    whole, by_bytes = (
        play(prepared, [*encode(model, text), eos], engine_pb2.FINISH_STOP).choices[0] for encode in (ids_of, bytewise)
    )
    assert summary(by_bytes) == summary(whole)
    return whole
