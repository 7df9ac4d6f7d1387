"""The gRPC and HTTP server around the engine. No other part of the backend knows of either, or of Prometheus."""
