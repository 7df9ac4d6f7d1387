"""One served model as the frontend sees it. Every entry point gets its token ids from `ServedModel.prepare`.

Nothing here changes after construction, waits or does I/O, so any thread may call it.
"""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tokenizers import Tokenizer, models

from tokenwire import __version__
from tokenwire._common.model_files import ModelFiles
from tokenwire._common.notes import NoteKind, Notes
from tokenwire._common.pooling import PoolingRequest, PoolingResponse
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.formats.base import ReplyFormat
from tokenwire_frontend.output import pooled
from tokenwire_frontend.output.beam_search import BeamSearch
from tokenwire_frontend.output.choice import OutputSettings
from tokenwire_frontend.output.detokenizer import Detokenizer
from tokenwire_frontend.output.reply import ReplyBuilder
from tokenwire_frontend.output.schema_check import OutputCollector, ReplySchemas
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.beams import ask_for_candidates
from tokenwire_frontend.prompt.chat import ChatRenderer
from tokenwire_frontend.prompt.encoder import TextEncoder, check_token_ids, too_long
from tokenwire_frontend.prompt.grammar import answer_forms, build_grammar
from tokenwire_frontend.prompt.ids_only import refuse_text, refuse_without_tokenizer
from tokenwire_frontend.prompt.images import ChatImages
from tokenwire_frontend.prompt.options import PromptOptions
from tokenwire_frontend.prompt.pooling_inputs import PoolingInputs
from tokenwire_frontend.prompt.request_schemas import RequestSchemas
from tokenwire_frontend.prompt.sampling import SamplingResolver
from tokenwire_frontend.prompt.tokens import InputTokens
from tokenwire_frontend.prompt.truncation import Truncation

_MAX_LISTED_ADAPTERS = 32
_TASKS = {
    pb.GenerateRequest: "generate",
    pb.EmbedRequest: "embed",
    pb.ScoreRequest: "score",
    pb.ClassifyRequest: "classify",
}


@dataclass(frozen=True)
class PreparedRequest:
    """A request that passed every check that needs no backend."""

    model: str
    """The name that the reply carries."""
    token_ids: list[int]
    sampling: pb.Sampling
    """With every default filled in."""
    notes: Notes
    submit: engine_pb2.Submit
    _text: str | None
    _template: pb.Template | None
    _output: OutputSettings
    _to_check: ReplySchemas

    @property
    def prompt(self) -> str:
        return self._output.detokenizer.decode(self.token_ids) if self._text is None else self._text

    def render(self) -> pb.RenderResponse:
        return pb.RenderResponse(
            model=self.model,
            prompt=self.prompt,
            token_ids=self.token_ids,
            template=self._template,
            sampling=self.sampling,
            notes=self.notes,
        )

    def reply(self) -> ReplyBuilder:
        sampling, first = self.sampling, pb.GenerateResponse(model=self.model, notes=self.notes)
        if sampling.return_token_ids:
            first.prompt_token_ids.extend(self.token_ids)
        if sampling.return_prompt_text:
            first.prompt_text = self.prompt
        echo = self.prompt if sampling.echo else ""
        if sampling.use_beam_search:
            return BeamSearch(self.submit, self._output, first, echo)
        collector = OutputCollector(self._to_check, len(echo)) if self._to_check else None
        return ReplyBuilder(self.submit, self._output, first, echo, collector)


def check_names(model_names: Iterable[str], adapter_names: Iterable[str]) -> None:
    if clash := set(model_names) & set(adapter_names):
        raise SetupError(f"{clash.pop()!r} names both the model and an adapter: change --served-model-name")


class ServedModel:
    def __init__(self, files: ModelFiles, info: engine_pb2.EngineInfo, options: PromptOptions) -> None:
        self.info = info
        self.names = options.served_model_name or (info.model,)
        check_names(self.names, set(info.adapters).difference(info.adapter_templates))
        self._files = files
        self._options = options
        self._special_tokens = files.special_tokens
        self.encoder = TextEncoder(files.tokenizer_json)
        self.detokenizer = Detokenizer(Tokenizer(models.BPE()) if files.ids_only else self.encoder.tokenizer)
        if not info.vocab_size:
            info.vocab_size = self.encoder.tokenizer.get_vocab_size()
        self._tokens = InputTokens(self.encoder, info)
        self._pooling_inputs = PoolingInputs(self._tokens, info, files.chat_templates.get("rerank", ""))
        self.chat = ChatRenderer(files, info.eos_token_ids, options, self.encoder, info.image_placeholder)
        self._chats_by_templates: dict[frozenset[tuple[str, str]], ChatRenderer] = {}
        self._adapter_chats = self._build_adapter_chats()
        self._sampling = SamplingResolver(files.generation_config, info, options, self.encoder)

        eos = ", ".join(f"{id} {self.detokenizer.decode([id])!r}" for id in info.eos_token_ids)
        self.summary = [*self.chat.summary, f"EOS ids: {eos or 'none'}"]
        self.summary += [
            f"adapter {name}: {line}" for name, chat in self._adapter_chats.items() for line in chat.summary
        ]
        if defaults := ", ".join(f"{name}={value:g}" for name, value in self._sampling.default_values.items()):
            self.summary.append(f"sampling defaults: {defaults}")
        self.warnings = [*(warning for _, warning in self.chat.problems), *self._sampling.warnings]
        if info.tasks and "generate" not in info.tasks:
            self.summary = [f"tasks: {', '.join(info.tasks)}"]
            self.warnings = ["--chat-template is not used: this model does not generate"] * bool(options.chat_template)
        if files.ids_only:
            self.summary = [f"no tokenizer: requests and replies are token ids. EOS ids: {list(info.eos_token_ids)}"]
            self.warnings = list(self._sampling.warnings)
        read = {name for each in self.chat.formats.values() for name in each.template.program.inputs}
        if unread := ", ".join(sorted(set(options.default_chat_template_kwargs or ()) - read)):
            self.warnings.append(f"--default-chat-template-kwargs sets {unread}, which the template does not read")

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

    def with_info(self, info: engine_pb2.EngineInfo) -> Self:
        """The same files, after the backend's adapters or weights have changed."""
        changed = copy.copy(self)
        changed.info = info
        changed._adapter_chats = changed._build_adapter_chats()
        return changed

    def model_info(self) -> pb.GetModelInfoResponse:
        info = self.info
        return pb.GetModelInfoResponse(
            model=self.names[0],
            aliases=self.names[1:],
            adapters=info.adapters,
            adapter_paths=info.adapter_paths,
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
            tasks=info.tasks,
            reads_images=bool(info.image_placeholder),
            labels=info.pooling.labels,
            prompt_names=sorted(info.pooling.prompts),
        )

    def tokenizer_info(self) -> pb.GetTokenizerInfoResponse:
        return pb.GetTokenizerInfoResponse(
            special_tokens={name: text for name, text in self._special_tokens.items() if isinstance(text, str)},
            added_tokens={id: text for text, id in self.detokenizer.added_ids.items()},
            chat_template=next((each.template.text for each in self.chat.formats.values()), ""),
            max_model_len=self.info.max_model_len,
        )

    def image_roles(self, model: str, chat: pb.Chat) -> frozenset[str]:
        """The roles whose messages can hold images."""
        return self._chat_for(model).format_for(chat).template.capabilities.parts if chat.messages else frozenset()

    def prepare(self, request: pb.GenerateRequest, seed: int, images: ChatImages | None = None) -> PreparedRequest:
        """`seed` is for a request that has none. Without `images`, any in the chat stay placeholders."""
        submit, notes = self._submit(request), Notes(request.notes)
        sampling = self._sampling.resolve(request.sampling, seed, notes)
        schemas = RequestSchemas(notes)
        answers = answer_forms(sampling, self._options, schemas)
        truncation = Truncation.of(request, self._sampling.room_for_prompt(sampling))
        limit = self._tokens.limit(truncation)
        kind, field = request.WhichOneof("input"), "prompt"
        text, template, reply_format, tools = None, None, ReplyFormat(), None
        if kind == "chat":
            field, chat = (
                "messages",
                self._chat_for(request.model).render(
                    request.chat, limit, notes, constrained=bool(answers), images=images
                ),
            )
            own_ids, text, template = chat.token_ids, chat.text, chat.template
            reply_format, tools = chat.reply_format, chat.tools
            submit.images.extend(engine_pb2.Image(data=each.data, field=each.field) for each in chat.images)
            if forwarded := self._forwarded_ids(request.chat, limit, notes):
                kind, own_ids, text, template = "token_ids", forwarded, None, None
                field = "prompt_token_ids"
        elif kind == "prompt":
            own_ids, text = self._tokens.of_text(request.prompt, limit, field), request.prompt
        elif kind == "token_ids":
            own_ids = self._tokens.of_ids(request.token_ids.ids, limit, field)
        else:
            raise RequestError("the request has no input: set prompt, chat or token_ids", field="prompt")
        special = kind != "token_ids" and _adds_special_tokens(request, default=kind == "prompt")
        token_ids, kept_ids = self._tokens.with_special_tokens(own_ids, special, truncation)
        self._tokens.check(token_ids, field)
        if truncation and len(kept_ids) < len(own_ids):
            if submit.images:
                raise RequestError("a prompt with images cannot be truncated", field="truncate_prompt_tokens")
            text = self.detokenizer.decode(kept_ids)
            if not truncation.keeps_end:
                reply_format = replace(reply_format, reasoning_opened=False)
        self._sampling.fit(sampling, len(token_ids), field, notes, chat=request.HasField("chat"))

        submit.prompt_token_ids.extend(token_ids)
        self._sampling.for_engine(sampling, submit.sampling)
        if grammar := build_grammar(answers, tools, reply_format, self.detokenizer.added_ids, schemas):
            submit.sampling.grammar.CopyFrom(grammar)
        if sampling.use_beam_search:
            ask_for_candidates(submit.sampling, sampling.n, self.info)
        self._refuse_if_strict(notes)
        hidden_ids = self._hidden_ids(sampling, reply_format)
        match_text = request.HasField("chat") and sampling.HasField("logprobs") and not sampling.return_token_ids
        cacheable = len(token_ids) - len(token_ids) % self.info.block_size if self.info.caches_prefixes else 0
        output = OutputSettings(self.detokenizer, token_ids, sampling, reply_format, hidden_ids, match_text, cacheable)
        model = submit.adapter or self.names[0]
        return PreparedRequest(model, token_ids, sampling, notes, submit, text, template, output, schemas.to_check)

    def tokenize(self, request: pb.TokenizeRequest, images: ChatImages | None = None) -> pb.TokenizeResponse:
        """Goes past the context length, since clients use it to find out whether a text fits."""
        self._adapter(request.model)
        if self._files.ids_only:
            refuse_without_tokenizer("prompt", "texts")
        notes = Notes(request.notes)
        with self._tokens.tokenizing(self._options.max_tokenize_tokens) as limit:
            if request.HasField("chat"):
                field, own_ids = "messages", self._chat_for(request.model).tokenize(request.chat, limit, notes, images)
            elif request.HasField("prompt"):
                field, own_ids = "prompt", self._tokens.of_text(request.prompt, limit, "prompt")
            else:
                raise RequestError("the request has no input: set prompt or chat", field="prompt")
            special = _adds_special_tokens(request, default=request.HasField("prompt"))
            token_ids, _ = self._tokens.with_special_tokens(own_ids, special, None)
            if self._options.max_tokenize_tokens and len(token_ids) > limit:
                raise too_long(len(token_ids), limit, field)
        self._refuse_if_strict(notes)
        return pb.TokenizeResponse(
            token_ids=token_ids,
            token_strs=map(self.encoder.tokenizer.id_to_token, token_ids if request.return_token_strs else ()),
            max_model_len=self.info.max_model_len,
            notes=notes,
        )

    def detokenize(self, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        self._adapter(request.model)
        if self._files.ids_only:
            refuse_without_tokenizer("token_ids", "texts")
        self._refuse_if_strict(notes := Notes(request.notes))
        with self._tokens.tokenizing(self._options.max_tokenize_tokens) as limit:
            token_ids = self._tokens.of_ids(request.token_ids, limit, "token_ids")
        check_token_ids(token_ids, self.info.vocab_size, "token_ids")
        text = self.detokenizer.decode(token_ids, skip_special_tokens=request.skip_special_tokens)
        return pb.DetokenizeResponse(text=text, notes=notes)

    def prepare_pooling(self, request: PoolingRequest, notes: Notes) -> list[engine_pb2.Submit]:
        shared = self._submit(request)
        submits = self._pooling_inputs.submits(request, notes)
        self._refuse_if_strict(notes)
        for submit in submits:
            submit.MergeFrom(shared)
        return submits

    def finish_pooling(
        self, request: PoolingRequest, submits: Sequence[engine_pb2.Submit], vectors: Sequence[pooled.Vector]
    ) -> PoolingResponse:
        """`vectors` are the engine's, in the order of `submits`."""
        response: PoolingResponse
        if isinstance(request, pb.EmbedRequest):
            response = pooled.embeddings(request, submits, vectors)
        elif isinstance(request, pb.ScoreRequest):
            response = pooled.scores(request, submits, vectors, self.info.pooling)
        else:
            response = pooled.classes(request, submits, vectors, self.info.pooling)
        response.model, response.digest = self._adapter(request.model) or self.names[0], self.info.digest
        response.usage.prompt_tokens = response.usage.total_tokens = sum(len(each.prompt_token_ids) for each in submits)
        return response

    def _build_adapter_chats(self) -> dict[str, ChatRenderer]:
        """For the adapters that have templates of their own. Those with the same ones share a renderer."""
        loaded_later = {name: dict(each.by_name) for name, each in self.info.adapter_templates.items()}
        templates = self._files.adapter_chat_templates | loaded_later
        known, self._chats_by_templates, chats = self._chats_by_templates, {}, {}
        for name in self.info.adapters:
            if (own := templates.get(name)) and not self._options.chat_template:
                key, files = frozenset(own.items()), self._files.with_adapter_templates(own)
                chat = known.get(key) or self._chats_by_templates.get(key)
                chat = chat or ChatRenderer(
                    files, self.info.eos_token_ids, self._options, self.encoder, self.info.image_placeholder
                )
                chats[name] = self._chats_by_templates[key] = chat
        return chats

    def _chat_for(self, model: str) -> ChatRenderer:
        return self._adapter_chats.get(model, self.chat)

    def _adapter(self, model: str) -> str:
        if not model or model in self.names:
            return ""
        if model in self.info.adapters:
            return model
        served = ", ".join([*self.names, *self.info.adapters[:_MAX_LISTED_ADAPTERS]])
        raise RequestError(
            f"the model {model[:200]!r} is not served here: use one of {served}",
            field="model",
            code=ErrorCode.NOT_FOUND,
        )

    def _submit(self, request: pb.GenerateRequest | PoolingRequest) -> engine_pb2.Submit:
        adapter, task, tasks = self._adapter(request.model), _TASKS[type(request)], self.info.tasks
        # Before a backend is known, and for one of release 1, the list is empty.
        if tasks and task not in tasks:
            raise RequestError(f"this model can {' and '.join(tasks)}, but it cannot {task}", field="model")
        if self._files.ids_only:
            refuse_text(request)
        limits.at_most(len(request.cache_salt), limits.MAX_CACHE_SALT_LENGTH, "characters", "cache_salt")
        user = hashlib.blake2b(request.user.encode(), digest_size=8).hexdigest() if request.user else ""
        return engine_pb2.Submit(
            adapter=adapter,
            adapter_digest=self.info.adapter_digests.get(adapter, ""),
            cache_salt=request.cache_salt,
            priority=request.priority,
            tenant_user=user,
        )

    def _refuse_if_strict(self, notes: Notes) -> None:
        if self._options.strict_requests:
            notes.refuse_any()

    def _forwarded_ids(self, chat: pb.Chat, limit: int, notes: Notes) -> list[int]:
        """The ids can hold any control token, so the server must allow them."""
        if self._options.enable_prompt_token_ids:
            return self._tokens.of_ids(chat.prompt_token_ids, limit, "prompt_token_ids")
        if chat.prompt_token_ids:
            message = "prompt_token_ids was left out, and messages was rendered: it needs --enable-prompt-token-ids"
            notes.add(NoteKind.IGNORED_FIELD, "prompt_token_ids", message)
        return []

    def _hidden_ids(self, sampling: pb.Sampling, reply_format: ReplyFormat) -> frozenset[int]:
        """Special tokens are skipped, but for those that a parser or a stop string waits for."""
        if not sampling.skip_special_tokens:
            return frozenset()
        special, added = self.detokenizer.special_ids, self.detokenizer.added_ids
        awaited = special.intersection(added.get(text) for text in (*reply_format.markers, *sampling.stop))
        return special - awaited if awaited else special


def _adds_special_tokens(request: pb.GenerateRequest | pb.TokenizeRequest, *, default: bool) -> bool:
    return request.add_special_tokens if request.HasField("add_special_tokens") else default
