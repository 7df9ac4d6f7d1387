"""Anthropic's Messages API.

`bodies` declares the fields, `requests` and `replies` translate `tokenwire.v1`, and `endpoints` has the routes.
"""

import re

from tokenwire_frontend.api.anthropic.endpoints import routes
from tokenwire_frontend.api.anthropic.replies import error_body
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi

ANTHROPIC = ApiProtocol(
    "anthropic",
    HttpApi(
        routes,
        paths=re.compile(r"/v1/messages(/.*)?", re.DOTALL),
        error_body=error_body,
        key_header="x-api-key",
        request_id_header="request-id",
    ),
)
