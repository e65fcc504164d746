"""Records goldens, and lists, compares, verifies, moves and deletes them."""
