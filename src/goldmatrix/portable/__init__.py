"""What the controller and the worker both use. It runs on Python 3.8, and needs only NumPy."""
