"""The OpenAI API, with vLLM's additions.

`bodies` declares the fields, `requests`, `completions` and `replies` translate `tokenwire.v1`, and `endpoints` has
the routes.
"""

import re

from tokenwire_frontend.api.openai.endpoints import routes
from tokenwire_frontend.api.openai.replies import error_body
from tokenwire_frontend.api.protocol import ApiProtocol, HttpApi

OPENAI = ApiProtocol("openai", HttpApi(routes, paths=re.compile(r".*", re.DOTALL), error_body=error_body))
