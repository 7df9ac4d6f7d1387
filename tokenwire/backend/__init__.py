"""The internal link between frontends and backends."""
