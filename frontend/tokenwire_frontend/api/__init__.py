"""The APIs. Each translates to and from `tokenwire.v1` messages, and leaves the rest to the service."""
