"""Everything that runs inside a cell: Python 3.8 and torch 1.7.1 upward, with NumPy and nothing else."""
