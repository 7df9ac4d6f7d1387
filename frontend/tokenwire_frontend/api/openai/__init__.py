"""The OpenAI API, with vLLM's additions.

`bodies` declares the fields, `requests`, `completions` and `replies` translate `tokenwire.v1`, and `endpoints` has
the routes.
"""

import re

from tokenwire_frontend.api.openai.endpoints import routes
from tokenwire_frontend.api.openai.replies import error_body
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi

# Anthropic's clients list /v1/models too, with their key in x-api-key.
OPENAI = ApiProtocol("openai", HttpApi(routes, re.compile(r".*", re.DOTALL), error_body, key_header="x-api-key"))
