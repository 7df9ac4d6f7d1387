"""The ops that a model is made of, and their implementations. Internal."""
