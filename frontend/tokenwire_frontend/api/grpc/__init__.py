"""The primary API, `tokenwire.v1`."""

from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.grpc.servicer import API, add_to_server
from tokenwire_frontend.api.protocol import ApiProtocol, GrpcApi

GRPC = ApiProtocol(API, grpc=GrpcApi(pb.DESCRIPTOR.services_by_name["InferenceService"].full_name, add_to_server))
