"""Internal plumbing that the servers and the commands share."""
