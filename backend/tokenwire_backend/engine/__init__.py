"""The loop, the scheduler, requests and sequences. Nothing here imports torch."""
