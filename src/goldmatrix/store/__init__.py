"""Locks, packs, and the stores that hold the packs."""

from goldmatrix.store.archive import Archive, open_store
from goldmatrix.store.base import Store
from goldmatrix.store.locks import Accepted, Golden, Locks, Provenance, Reference, Stored, exclusive
from goldmatrix.store.packs import read_loose

__all__ = [
    "Accepted",
    "Archive",
    "Golden",
    "Locks",
    "Provenance",
    "Reference",
    "Store",
    "Stored",
    "exclusive",
    "open_store",
    "read_loose",
]
