"""A load generator. Both kinds of server get the same prompts and are timed by the same code.

trace_file -> trace -> prompts -> load (when to send) -> targets (how to send) -> report, plot
"""
