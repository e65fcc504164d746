"""How a stack becomes an image."""
