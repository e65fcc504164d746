"""Explains a failure, compares two runs or files, and says what this machine can run."""
