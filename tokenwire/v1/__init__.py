"""The public API, generated from proto/tokenwire/v1."""
