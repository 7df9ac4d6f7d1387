"""The request bodies, as declarations. `other_fields.py` decides the keys that are not declared here."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenwire._common.json_reader import Alias, Harmless, Int32, Int64, JsonObject, LeftOut, Refused, TokenIds
from tokenwire_frontend.api.openai import other_fields as others

INPUTS = "a string, a list of strings, a list of token ids or a list of such lists"

Inputs = Annotated[str | list[Any], Meta(description=INPUTS)]
Schema = Annotated[dict[str, Any] | bool | str, Meta(description="a JSON schema, or its text")]
Limit = Annotated[int, Meta(ge=-(2**31))]
"""A count for which clients also send a huge number to mean "no limit"."""


class JsonSchemaFormat(JsonObject):
    schema: Schema | None = None

    other_fields = dict.fromkeys(("name", "description", "strict"), Harmless())  # a schema is always enforced


class ResponseFormat(JsonSchemaFormat):
    """llama.cpp and others take `schema` here, beside `type`."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputsFields(JsonObject):
    json: Schema | None = None
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None

    other_fields = {
        "structural_tag": others.ON_GENERATION["structural_tag"],
        **dict.fromkeys(("disable_any_whitespace", "whitespace_pattern"), LeftOut("the whitespace cannot be chosen")),
        "disable_additional_properties": LeftOut('write "additionalProperties": false in the schema'),
        "disable_fallback": Harmless(),
    }


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    other_fields = {"include_obfuscation": Harmless()}


class ReasoningOptions(JsonObject):
    """`reasoning` as OpenRouter takes it, or `thinking` as Anthropic, DeepSeek and GLM do."""

    effort: str | None = None
    enabled: bool | None = None
    type: Literal["enabled", "disabled", "adaptive"] | None = None
    exclude: bool = False

    other_fields = dict.fromkeys(("max_tokens", "budget_tokens"), LeftOut("only max_tokens limits the reasoning"))


class ChatFields(JsonObject):
    """What makes a chat's prompt. Chat completions and /tokenize both take these."""

    messages: Annotated[list[Any], Meta(description="a list of messages")]
    tools: list[dict[str, Any]] = []
    tool_choice: Any = None
    functions: list[dict[str, Any]] = []
    function_call: Any = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    reasoning: ReasoningOptions | bool | str | None = None

    other_fields = {
        "think": Alias("reasoning"),
        "thinking": Alias("reasoning"),
        "chat_template": Refused("cannot come with a request; start the server with --chat-template"),
    }


class RequestFields(JsonObject):
    model: str = ""
    request_id: str = ""

    other_fields = others.ON_EVERY_ROUTE


class PromptFields(RequestFields):
    """What every request that runs the model has."""

    priority: Int32 = 0
    cache_salt: str = ""
    user: Any = None
    safety_identifier: Any = None
    """OpenAI's newer name for `user`. Clients send numbers too."""
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Limit | None = None
    truncation_side: Literal["left", "right"] | None = None


class KvTransferParams(JsonObject):
    """What a router passes from the server that read a prompt to the one that answers it."""

    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_host: str = ""
    remote_port: Int32 = 0
    prompt_token_ids: TokenIds = []

    other_fields = others.ON_KV_TRANSFER


class GenerationFields(PromptFields):
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    min_tokens: Int32 | None = None
    n: Int32 | None = None
    best_of: Int32 | None = None
    seed: Int64 | None = None
    do_sample: bool = True
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Limit | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[
        dict[str, float | bool | None] | list[tuple[Int32, float | bool]],
        Meta(description='an object from token ids to numbers, such as {"42": -100}'),
    ] = {}
    allowed_token_ids: TokenIds = []
    bad_words: str | list[str] = []
    logits_processors: Annotated[
        dict[str, dict[str, Any] | None] | tuple[()],
        Meta(description='an object such as {"ClassName": {"argument": 1}}'),
    ] = {}

    stop: Annotated[str | list[str | None], Meta(description="a string or a list of strings")] = []
    stop_token_ids: TokenIds = []
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputsFields = msgspec.field(default_factory=StructuredOutputsFields)
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    grammar: str = ""

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    echo: bool | None = None
    logprobs: Annotated[bool | Int32 | None, Meta(description="true, false or a whole number")] = None
    top_logprobs: Int32 | None = None
    logprob_token_ids: TokenIds = []
    prompt_logprobs: Int32 | None = None
    skip_special_tokens: bool | None = None
    include_reasoning: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    return_prompt_text: bool | None = None
    kv_transfer_params: KvTransferParams | None = None


class ChatCompletionBody(GenerationFields):
    """Together with ChatFields."""

    other_fields = others.ON_CHAT


class CompletionBody(GenerationFields, kw_only=True):
    prompt: Inputs

    other_fields = others.ON_COMPLETION


class EmbeddingsBody(PromptFields, kw_only=True):
    input: Inputs
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] = "float"
    prompt_name: str | None = None
    normalize: bool | None = None

    other_fields = others.ON_EMBEDDINGS


class TokenizeBody(RequestFields):
    """With `prompt`, or together with ChatFields."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    other_fields = {
        **others.ON_EVERY_ROUTE,
        "content": Alias("prompt"),
        "add_special": Alias("add_special_tokens"),
        "parse_special": Refused("is not supported: a special token's text always becomes that token", off=(True,)),
        "with_pieces": LeftOut("ask for return_token_strs"),
        "response_format": Harmless(),  # it is never a part of the prompt
    }


class DetokenizeBody(RequestFields, kw_only=True):
    tokens: TokenIds
    skip_special_tokens: bool = False
