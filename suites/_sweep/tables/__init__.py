"""The operators, a module for each family. Formulas use NumPy alone, and never call torch."""

from _sweep.tables import (
    attention,
    complexes,
    convolutions,
    elementwise,
    factories,
    indexing,
    keywords,
    linalg,
    losses,
    mixed,
    normalisation,
    products,
    reductions,
    resampling,
    spectra,
)

_FAMILIES = (elementwise, reductions, products, convolutions, normalisation, resampling, indexing, attention)
_MORE = (losses, linalg, spectra, complexes, mixed, factories, keywords)
OPERATORS = [operator for family in (*_FAMILIES, *_MORE) for operator in family.OPERATORS]
