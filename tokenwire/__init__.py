"""An LLM inference service. Applications use `tokenwire.client` and the messages in `tokenwire.v1`."""

__version__ = "0.1.0"
