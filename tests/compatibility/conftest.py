from tests.support.commands import backend, fake_fleet, server, tokenwire  # noqa: F401
