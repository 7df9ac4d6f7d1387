"""The stateless half of tokenwire: APIs, prompts, routing and output. It never imports torch."""
