"""The OpenAI API: `requests` and `replies` translate to and from the public protobuf, and `endpoints` serves them."""

from tokenwire_frontend.api.openai.endpoints import routes

__all__ = ["routes"]
