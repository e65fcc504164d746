"""The operators, a module for each family. Formulas use NumPy alone, and never call torch."""

from _sweep.tables import (
    attention,
    convolutions,
    elementwise,
    indexing,
    linalg,
    losses,
    normalisation,
    products,
    reductions,
    resampling,
    spectra,
)

_FAMILIES = (elementwise, reductions, products, convolutions, normalisation, resampling, indexing, attention)
OPERATORS = [operator for family in (*_FAMILIES, losses, linalg, spectra) for operator in family.OPERATORS]
