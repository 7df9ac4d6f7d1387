"""From the engine's vectors to embeddings, scores and classes."""

import math
from collections.abc import Sequence

from tokenwire.backend.v1 import engine_pb2
from tokenwire.v1 import inference_pb2 as pb

Vector = Sequence[float]
Submits = Sequence[engine_pb2.Submit]


def embeddings(request: pb.EmbedRequest, submits: Submits, vectors: Sequence[Vector]) -> pb.EmbedResponse:
    response = pb.EmbedResponse()
    for submit, vector in zip(submits, vectors, strict=True):
        if request.HasField("dimensions") or request.normalize:
            vector = _unit(vector[: request.dimensions or None])
        response.embeddings.add(values=vector, token_ids=submit.prompt_token_ids if request.return_token_ids else ())
    return response


def scores(
    request: pb.ScoreRequest, submits: Submits, vectors: Sequence[Vector], pooling: engine_pb2.PoolingInfo
) -> pb.ScoreResponse:
    response, num_queries = pb.ScoreResponse(), len(submits) - len(request.documents)  # 0 for a reranker
    queries = [_unit(vector) for vector in vectors[:num_queries]]
    for index, (submit, vector) in enumerate(zip(submits[num_queries:], vectors[num_queries:], strict=True)):
        token_ids = list(submit.prompt_token_ids)
        if queries:
            score = math.fsum(map(float.__mul__, queries[index % num_queries], _unit(vector)))
            token_ids[:0] = submits[index % num_queries].prompt_token_ids
        else:
            [score] = _activated(vector, request, pooling)
        response.results.add(index=index, score=score, token_ids=token_ids if request.return_token_ids else ())
    return response


def best_first(response: pb.ScoreResponse, top_n: int) -> pb.ScoreResponse:
    """Reorders it in place. Equal scores keep their order, and a `top_n` of 0 keeps all."""
    response.results.sort(key=lambda result: -result.score)
    del response.results[top_n or len(response.results) :]
    return response


def classes(
    request: pb.ClassifyRequest, submits: Submits, vectors: Sequence[Vector], pooling: engine_pb2.PoolingInfo
) -> pb.ClassifyResponse:
    response = pb.ClassifyResponse()
    for submit, logits in zip(submits, vectors, strict=True):
        response.results.add(
            label=pooling.labels[max(range(len(logits)), key=logits.__getitem__)],
            probs=_activated(logits, request, pooling),
            token_ids=submit.prompt_token_ids if request.return_token_ids else (),
        )
    return response


def _activated(
    logits: Vector, request: pb.ScoreRequest | pb.ClassifyRequest, pooling: engine_pb2.PoolingInfo
) -> Vector:
    if pooling.activation == "identity" or (request.HasField("use_activation") and not request.use_activation):
        return logits
    if pooling.activation == "sigmoid":
        return [_softmax([logit, 0])[0] for logit in logits]
    return _softmax(logits)


def _softmax(logits: Vector) -> list[float]:
    highest = max(logits)
    weights = [math.exp(logit - highest) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _unit(vector: Vector) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]
