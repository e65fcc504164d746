"""The programs that keep images and run containers."""
