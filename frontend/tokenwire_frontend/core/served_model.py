"""One served model as the frontend sees it. Every entry point gets its token ids from `ServedModel.prepare`.

Nothing here changes after construction, waits or does I/O, so any thread may call it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenwire import __version__
from tokenwire._common.model_files import ModelFiles
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReplyFormat
from tokenwire_frontend.output.choice import OutputSettings
from tokenwire_frontend.output.detokenizer import Detokenizer
from tokenwire_frontend.output.reply import ReplyBuilder
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.chat import ChatRenderer
from tokenwire_frontend.prompt.encoder import TextEncoder, check_token_ids, too_long
from tokenwire_frontend.prompt.grammar import answer_forms, build_grammar
from tokenwire_frontend.prompt.options import PromptOptions
from tokenwire_frontend.prompt.sampling import SamplingResolver


@dataclass(frozen=True)
class PreparedRequest:
    """A request that passed every check that needs no backend."""

    model: str
    """The name that the reply carries."""
    token_ids: list[int]
    sampling: pb.Sampling
    """With every default filled in."""
    _text: str | None
    _template: pb.Template | None
    _submit: engine_pb2.Submit
    _output: OutputSettings

    @property
    def prompt(self) -> str:
        return self._output.detokenizer.decode(self.token_ids) if self._text is None else self._text

    def render(self) -> pb.RenderResponse:
        return pb.RenderResponse(
            prompt=self.prompt, token_ids=self.token_ids, template=self._template, sampling=self.sampling
        )

    def reply(self) -> ReplyBuilder:
        return ReplyBuilder(self.model, self._submit, self._output, self.prompt if self.sampling.echo else "")


class ServedModel:
    def __init__(self, files: ModelFiles, info: engine_pb2.EngineInfo, options: PromptOptions) -> None:
        self.info = info
        self.names = options.served_model_name or (info.model,)
        if clash := set(self.names) & set(info.adapters):
            raise SetupError(f"{clash.pop()!r} names both the model and an adapter: change --served-model-name")
        self._options = options
        self.encoder = TextEncoder(files.tokenizer_json)
        self.detokenizer = Detokenizer(self.encoder.tokenizer)
        if not info.vocab_size:
            info.vocab_size = self.encoder.tokenizer.get_vocab_size()
        self.chat = ChatRenderer(files, info.eos_token_ids, options, self.encoder)
        self._sampling = SamplingResolver(files.generation_config, info, options, self.encoder)

        eos = ", ".join(f"{id} {self.detokenizer.decode([id])!r}" for id in info.eos_token_ids)
        self.summary = [*self.chat.summary, f"EOS ids: {eos or 'none'}"]
        if defaults := ", ".join(f"{name}={value:g}" for name, value in self._sampling.from_model.items()):
            self.summary.append(f"defaults from generation_config.json: {defaults}")
        self.warnings = [*(warning for _, warning in self.chat.problems), *self._sampling.warnings]

    @classmethod
    def without_backend(
        cls,
        model: str,
        files: ModelFiles,
        config: Mapping[str, Any],
        options: PromptOptions,
        *,
        max_model_len: int | None = None,
        adapters: Sequence[str] = (),
        logits_processors: Sequence[str] = (),
    ) -> Self:
        """For checking and rendering before any weights load. `config` is config.json, and may be empty.

        The context is unlimited unless it is given: only a backend knows how much of it fits in memory.
        """
        vocab_size = config.get("vocab_size")
        info = engine_pb2.EngineInfo(
            model=model,
            max_model_len=max_model_len or (1 << 31) - 1,
            vocab_size=vocab_size if isinstance(vocab_size, int) and 0 < vocab_size < 1 << 31 else 0,
            eos_token_ids=files.eos_token_ids,
            adapters=adapters,
            logits_processors=logits_processors,
        )
        return cls(files, info, options)

    def model_info(self) -> pb.GetModelInfoResponse:
        info = self.info
        return pb.GetModelInfoResponse(
            model=self.names[0],
            aliases=self.names[1:],
            adapters=info.adapters,
            max_model_len=info.max_model_len,
            vocab_size=info.vocab_size,
            eos_token_ids=info.eos_token_ids,
            template=self.chat.identity,
            digest=info.digest,
            dtype=info.dtype,
            quantization=info.quantization,
            device=info.device,
            kernels=info.kernels,
            version=__version__,
        )

    def prepare(self, request: pb.GenerateRequest, seed: int) -> PreparedRequest:
        """`seed` is for a request that has none."""
        submit = self._submit(request)
        sampling = self._sampling.resolve(request.sampling, seed)
        answers = answer_forms(sampling, self._options)
        kind, context = request.WhichOneof("input"), self.info.max_model_len
        text, template, reply_format, tools = None, None, ReplyFormat(), None
        if kind == "chat":
            field, chat = "messages", self.chat.render(request.chat, context, constrained=bool(answers))
            token_ids, text, template = chat.token_ids, chat.text, chat.template
            reply_format, tools = chat.reply_format, chat.tools
        elif kind == "prompt":
            field, text = "prompt", request.prompt
            token_ids = self._encode(text, context, field)
        elif kind == "token_ids":
            field, token_ids = "prompt", self._given_ids(request.token_ids.ids, context, "prompt")
        else:
            raise RequestError("the request has no input: set prompt, chat or token_ids", field="prompt")
        self._check_input(token_ids, field)
        self._sampling.fit(sampling, len(token_ids), field, chat=kind == "chat")

        submit.prompt_token_ids.extend(token_ids)
        self._sampling.for_engine(sampling, submit.sampling)
        if grammar := build_grammar(answers, tools, reply_format, self.detokenizer.added_ids):
            submit.sampling.grammar.CopyFrom(grammar)
        output = OutputSettings(
            self.detokenizer, token_ids, sampling, reply_format, self._hidden_ids(sampling, reply_format)
        )
        return PreparedRequest(submit.adapter or self.names[0], token_ids, sampling, text, template, submit, output)

    def tokenize(self, request: pb.TokenizeRequest) -> pb.TokenizeResponse:
        """Goes past the context length, since finding out whether a text fits is what it is for."""
        self._adapter(request.model)
        limit = max(self.info.max_model_len, limits.MAX_TOKENIZE_TOKENS)
        if request.HasField("chat"):
            token_ids = self.chat.render(request.chat, limit).token_ids
        elif request.HasField("prompt"):
            special = request.add_special_tokens or not request.HasField("add_special_tokens")
            token_ids = self._encode(request.prompt, limit, "prompt", add_special_tokens=special)
        else:
            raise RequestError("the request has no input: set prompt or chat", field="prompt")
        return pb.TokenizeResponse(token_ids=token_ids, max_model_len=self.info.max_model_len)

    def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self._adapter(request.model)
        limit = max(self.info.max_model_len, limits.MAX_TOKENIZE_TOKENS)
        token_ids = self._given_ids(request.token_ids, limit, "token_ids")
        check_token_ids(token_ids, self.info.vocab_size, "token_ids")
        text = self.detokenizer.decode(token_ids, skip_special_tokens=request.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)

    def prepare_embed(self, request: pb.EmbedRequest) -> list[engine_pb2.Submit]:
        shared, size = self._submit(request), self.info.embedding_size
        if not request.inputs:
            raise RequestError("input is empty: give at least one text", field="input")
        limits.at_most(len(request.inputs), limits.MAX_EMBED_INPUTS, "entries", "input")
        if request.HasField("dimensions") and not 1 <= request.dimensions <= (size or request.dimensions):
            raise RequestError(f"dimensions must be from 1 to {size}, not {request.dimensions}", field="dimensions")
        submits = []
        for index, each in enumerate(request.inputs):
            field = f"input[{index}]" if len(request.inputs) > 1 else "input"
            if each.text:
                token_ids = self._encode(each.text, self.info.max_model_len, field)
            else:
                token_ids = self._given_ids(each.token_ids.ids, self.info.max_model_len, field)
            self._check_input(token_ids, field)
            submits.append(engine_pb2.Submit(prompt_token_ids=token_ids, embed=True))
            submits[-1].MergeFrom(shared)
        return submits

    def finish_embed(
        self, request: pb.EmbedRequest, submits: Sequence[engine_pb2.Submit], vectors: Sequence[Sequence[float]]
    ) -> pb.EmbedResponse:
        """`vectors` are the engine's embeddings, in the order of `submits`."""
        tokens = sum(len(submit.prompt_token_ids) for submit in submits)
        response = pb.EmbedResponse(
            model=self._adapter(request.model) or self.names[0],
            usage=pb.Usage(prompt_tokens=tokens, total_tokens=tokens),
        )
        for vector in vectors:
            if request.HasField("dimensions"):
                kept = vector[: request.dimensions]
                length = math.hypot(*kept) or 1.0
                vector = [value / length for value in kept]
            response.embeddings.add(values=vector)
        return response

    def _adapter(self, model: str) -> str:
        if not model or model in self.names:
            return ""
        if model in self.info.adapters:
            return model
        served = ", ".join([*self.names, *self.info.adapters])
        raise RequestError(
            f"the model {model[:200]!r} is not served here: use one of {served}",
            field="model",
            code=ErrorCode.NOT_FOUND,
        )

    def _submit(self, request: pb.GenerateRequest | pb.EmbedRequest) -> engine_pb2.Submit:
        adapter = self._adapter(request.model)
        limits.at_most(len(request.cache_salt), limits.MAX_CACHE_SALT_LENGTH, "characters", "cache_salt")
        return engine_pb2.Submit(adapter=adapter, cache_salt=request.cache_salt, priority=request.priority)

    def _encode(self, text: str, limit: int, field: str, *, add_special_tokens: bool = True) -> list[int]:
        self.encoder.refuse_if_far_too_long(text, limit, field)
        return self.encoder.encode(text, add_special_tokens=add_special_tokens)

    def _given_ids(self, token_ids: Sequence[int], limit: int, field: str) -> list[int]:
        if len(token_ids) > limit:
            raise too_long(len(token_ids), limit, field)
        return list(token_ids)

    def _check_input(self, token_ids: Sequence[int], field: str) -> None:
        if not token_ids:
            raise RequestError(f"{field} is empty: the model needs at least one token", field=field)
        if len(token_ids) > self.info.max_model_len:
            raise too_long(len(token_ids), self.info.max_model_len, field)
        # Text too: a tokenizer may have been given more tokens than the weights have rows.
        check_token_ids(token_ids, self.info.vocab_size, field)

    def _hidden_ids(self, sampling: pb.Sampling, reply_format: ReplyFormat) -> frozenset[int]:
        """Special tokens are skipped, but for those that a parser or a stop string waits for."""
        if not sampling.skip_special_tokens:
            return frozenset()
        special, added = self.detokenizer.special_ids, self.detokenizer.added_ids
        awaited = special.intersection(added.get(text) for text in (*reply_format.markers, *sampling.stop))
        return special - awaited if awaited else special
