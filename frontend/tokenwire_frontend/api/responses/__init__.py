"""OpenAI's Responses API, stateless: the client sends the history.

`bodies` declares the fields, `requests` and `replies` translate `tokenwire.v1`, and `endpoints` has the routes.
"""

import re

from tokenwire_frontend.api.openai.replies import error_body
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi
from tokenwire_frontend.api.responses.endpoints import routes

RESPONSES = ApiProtocol(
    "responses",
    HttpApi(
        routes,
        paths=re.compile(r"(/openai)?/v1/responses(/.*)?", re.DOTALL),
        error_body=error_body,
        key_header="x-api-key",
    ),
)
