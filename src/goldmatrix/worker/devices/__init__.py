"""The hardware that a case runs on, and torch's settings for it."""
