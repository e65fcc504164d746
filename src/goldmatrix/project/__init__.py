"""A user's project: its matrix, its suites, its images, and the cells that a command selects."""
