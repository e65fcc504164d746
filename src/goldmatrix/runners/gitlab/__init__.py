"""Writes the pipeline that runs cells on GitLab's runners."""
