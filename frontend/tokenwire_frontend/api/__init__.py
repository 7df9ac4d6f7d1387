"""The APIs. Each translates to and from `tokenwire.v1` messages, and leaves the rest to the service.

A new API is a package here that defines an ApiProtocol, and one entry in `registry.py`.
"""
