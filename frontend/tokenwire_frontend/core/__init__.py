"""What every API shares: the service, a request's context, the served model and the metrics."""
