"""The requests that run a model over texts and generate nothing."""

from tokenwire.v1 import inference_pb2 as pb

PoolingRequest = pb.EmbedRequest | pb.ScoreRequest | pb.ClassifyRequest
PoolingResponse = pb.EmbedResponse | pb.ScoreResponse | pb.ClassifyResponse
