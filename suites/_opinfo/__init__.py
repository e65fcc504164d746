"""The checks of the ``opinfo`` suite, on the operators and samples that the stack's own tests describe."""
