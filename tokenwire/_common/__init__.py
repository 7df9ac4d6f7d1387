"""Internal code that the two servers and the commands share. Nothing here is public API."""
