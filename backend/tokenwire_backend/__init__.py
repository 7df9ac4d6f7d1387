"""The stateful half of tokenwire: scheduling, the KV cache, the model and sampling."""
