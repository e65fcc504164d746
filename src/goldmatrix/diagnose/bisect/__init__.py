"""``goldmatrix bisect``: finds the first build at which some cases change their verdict."""
