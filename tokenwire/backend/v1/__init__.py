"""Generated from proto/tokenwire/backend/v1."""
