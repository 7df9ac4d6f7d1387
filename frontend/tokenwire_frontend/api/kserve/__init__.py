"""KServe's Open Inference Protocol, by REST and by gRPC."""

from tokenwire_frontend.api.kserve.rest import routes
from tokenwire_frontend.api.kserve.servicer import add_to_server

__all__ = ["add_to_server", "routes"]
