"""From a request to token ids and resolved settings. Synchronous, CPU-bound and thread-safe."""
