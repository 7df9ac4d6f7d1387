"""The admin API, which changes the adapters and the weights of running backends."""

import re

from tokenwire.v1 import admin_pb2 as pb
from tokenwire_frontend.api.admin.endpoints import PATHS, routes
from tokenwire_frontend.api.admin.servicer import API, add_to_server
from tokenwire_frontend.api.openai.replies import error_body
from tokenwire_frontend.api.protocol import ApiProtocol, GrpcApi, HttpApi

ADMIN = ApiProtocol(
    API,
    HttpApi(routes, re.compile("|".join(PATHS)), error_body),
    GrpcApi(pb.DESCRIPTOR.services_by_name["AdminService"].full_name, add_to_server),
    is_admin=True,
)
