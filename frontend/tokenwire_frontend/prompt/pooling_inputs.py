"""The sequences that an embedding, a score or a classification needs, as sentence-transformers would tokenize them."""

from collections.abc import Iterator, Sequence

from tokenwire._common.json_reader import shown
from tokenwire._common.notes import NoteKind, Notes
from tokenwire._common.pooling import PoolingRequest
from tokenwire.backend.v1 import engine_pb2
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.prompt import limits
from tokenwire_frontend.prompt.rerank_template import read_rerank_template
from tokenwire_frontend.prompt.tokens import InputTokens
from tokenwire_frontend.prompt.truncation import Truncation

# Checkpoints and APIs have several names for each side of a search.
_SYNONYMS = (("query", "search_query"), ("document", "passage", "corpus", "search_document"))


class PoolingInputs:
    def __init__(self, tokens: InputTokens, info: engine_pb2.EngineInfo, rerank_template: str = "") -> None:
        self._tokens = tokens
        self._template = read_rerank_template(rerank_template, tokens.encoder)
        self._pooling = info.pooling
        self._embedding_size = info.embedding_size

    def submits(self, request: PoolingRequest, notes: Notes) -> list[engine_pb2.Submit]:
        truncation = Truncation.of(request, self._tokens.max_model_len)
        if isinstance(request, pb.ScoreRequest):
            return list(self._for_scores(request, truncation))
        _check_count(request.inputs, "input")
        prompt = ""
        if isinstance(request, pb.EmbedRequest):
            self._check_vector_settings(request)
            prompt = self._chosen_prompt(request, notes)
        special = request.add_special_tokens or not request.HasField("add_special_tokens")
        return [
            self._single(each, prompt, special, truncation, _entry("input", index, request.inputs))
            for index, each in enumerate(request.inputs)
        ]

    def _check_vector_settings(self, request: pb.EmbedRequest) -> None:
        size = self._embedding_size
        if request.HasField("dimensions") and not 1 <= request.dimensions <= (size or request.dimensions):
            raise RequestError(f"dimensions must be from 1 to {size}, not {request.dimensions}", field="dimensions")
        if request.HasField("normalize") and not request.normalize and self._pooling.normalized:
            message = (
                "normalize cannot be false: this model's vectors have length 1, unless --pooler-config says otherwise"
            )
            raise RequestError(message, field="normalize")

    def _chosen_prompt(self, request: pb.EmbedRequest, notes: Notes) -> str:
        name = request.prompt_name if request.HasField("prompt_name") else self._pooling.default_prompt_name
        if (prompt := self._prompt_named(name)) is not None:
            return prompt
        if name and not any(name in names for names in _SYNONYMS):
            known = ", ".join(sorted(self._pooling.prompts)) or "none"
            raise RequestError(f"the model has no prompt {shown(name)}: it has {known}", field="prompt_name")
        if name:
            notes.add(
                NoteKind.IGNORED_FIELD, "prompt_name", f"prompt_name was left out: the model has no {name} prompt"
            )
        return ""

    def _prompt_named(self, name: str) -> str | None:
        names = [name, *(other for synonyms in _SYNONYMS if name in synonyms for other in synonyms)]
        return next((self._pooling.prompts[each] for each in names if each in self._pooling.prompts), None)

    def _single(
        self, given: pb.EmbedInput, prompt: str, special: bool, truncation: Truncation | None, field: str
    ) -> engine_pb2.Submit:
        tokens, limit, instruction_tokens = self._tokens, self._tokens.limit(truncation), 0
        if given.text:
            own_ids = self._encode(prompt + given.text, limit, field)
            if prompt:
                instruction_tokens = len(self._encode(prompt, limit, field)) + special * len(
                    tokens.encoder.special_affixes[0]
                )
        else:
            own_ids, special = tokens.of_ids(given.token_ids.ids, limit, field), False
        token_ids, _ = tokens.with_special_tokens(own_ids, special, truncation)
        tokens.check(token_ids, field)
        return engine_pb2.Submit(prompt_token_ids=token_ids, embed=True, instruction_tokens=instruction_tokens)

    def _for_scores(self, request: pb.ScoreRequest, truncation: Truncation | None) -> Iterator[engine_pb2.Submit]:
        """A reranker reads each pair. An embedding model reads the queries, and then the documents."""
        queries, documents = request.queries, request.documents
        _check_count(queries, "queries")
        _check_count(documents, "documents")
        if len(queries) not in (1, len(documents)):
            message = f"queries has {len(queries)} entries for {len(documents)} documents: give one, or one for each"
            raise RequestError(message, field="queries")
        for name in ("top_n", "max_tokens_per_doc"):
            if getattr(request, name) < 0:
                raise RequestError(f"{name} cannot be negative", field=name)
        is_reranker, limit = bool(self._pooling.labels), self._tokens.limit(truncation)
        around_query, around_document = self._around_texts(is_reranker)
        query_ids = [
            self._encode(each.join(around_query), limit, _entry("queries", at, queries))
            for at, each in enumerate(queries)
        ]
        if not is_reranker:
            for at, ids in enumerate(query_ids):
                yield self._alone(ids, truncation, _entry("queries", at, queries))
        for at, document in enumerate(documents):
            field, cut_to = f"documents[{at}]", request.max_tokens_per_doc or None
            text = document.join(around_document)
            ids = self._encode(text, self._tokens.tokenize_limit if cut_to else limit, field)[:cut_to]
            yield (
                self._pair(query_ids[at % len(queries)], ids, truncation, field)
                if is_reranker
                else self._alone(ids, truncation, field)
            )

    def _around_texts(self, is_reranker: bool) -> list[tuple[str, str]]:
        """What goes before and after a query, and a document."""
        if is_reranker and self._template:
            return [self._template.around_query, self._template.around_document]
        return [("" if is_reranker else self._prompt_named(names[0]) or "", "") for names in _SYNONYMS]

    def _alone(self, own_ids: list[int], truncation: Truncation | None, field: str) -> engine_pb2.Submit:
        token_ids, _ = self._tokens.with_special_tokens(own_ids, True, truncation)
        self._tokens.check(token_ids, field)
        return engine_pb2.Submit(prompt_token_ids=token_ids, embed=True)

    def _pair(
        self, query: list[int], document: list[int], truncation: Truncation | None, field: str
    ) -> engine_pb2.Submit:
        before, between, after, typed_from = (
            self._template.layout if self._template else self._tokens.encoder.pair_layout
        )
        if truncation:
            query, document = truncation.cut_pair(query, document, len(before) + len(between) + len(after))
        token_ids = before + query + between + document + after
        self._tokens.check(token_ids, field)
        second_segment = 0 if typed_from is None else len(before) + len(query) + typed_from
        return engine_pb2.Submit(prompt_token_ids=token_ids, embed=True, second_segment=second_segment)

    def _encode(self, text: str, limit: int, field: str) -> list[int]:
        return self._tokens.of_text(text.lower() if self._pooling.lower_case else text, limit, field)


def _check_count(entries: Sequence[object], field: str) -> None:
    if not entries:
        raise RequestError(f"{field} is empty: give at least one text", field=field)
    limits.at_most(len(entries), limits.MAX_EMBED_INPUTS, "entries", field)


def _entry(field: str, index: int, entries: Sequence[object]) -> str:
    return f"{field}[{index}]" if len(entries) > 1 else field
