"""Start-up and shutdown of a frontend's worker processes."""
