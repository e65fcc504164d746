"""Runs cells as batch jobs. Their state is kept in the run's folder, so that a run can be resumed."""
