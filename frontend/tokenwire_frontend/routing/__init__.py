"""Finds backends, chooses one for each request, and moves the request when that one is lost."""
