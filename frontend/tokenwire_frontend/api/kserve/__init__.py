"""KServe's Open Inference Protocol, by REST and by gRPC, and its older v1 protocol."""

import re

from tokenwire.kserve import inference_pb2 as oip
from tokenwire_frontend.api.kserve import rest, v1
from tokenwire_frontend.api.kserve.servicer import API, add_to_server
from tokenwire_frontend.api.protocol import ApiProtocol, GrpcApi, HttpApi

KSERVE = ApiProtocol(
    API,
    HttpApi(
        lambda service: [*rest.routes(service), *v1.routes(service)],
        paths=re.compile(r"/|/v2(/.*)?|/v1/models/.+:predict"),
        error_body=lambda error, status: {"error": error.message},
        open_paths=re.compile(r"/|/v2/health/(live|ready)|/v2/models/.+/ready"),
    ),
    GrpcApi(
        oip.DESCRIPTOR.services_by_name["GRPCInferenceService"].full_name,
        add_to_server,
        open_methods=("ServerLive", "ServerReady", "ModelReady"),
    ),
)
