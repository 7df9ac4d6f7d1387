"""The syntax in which each model family writes its reasoning and tool calls."""
