"""Locks, packs, the stores that hold the packs, the git history of the locks, and plain files."""

from goldmatrix.store.archive import Archive, in_parallel, open_store
from goldmatrix.store.base import FolderStore, LostError, Store
from goldmatrix.store.bundles import SETTINGS, opened_bundle, require_whole, write_bundle
from goldmatrix.store.files import Files, FolderFiles, open_files
from goldmatrix.store.git import GitHistory, commit_of
from goldmatrix.store.locks import (
    REFERENCE,
    Accepted,
    Entry,
    Golden,
    Lock,
    Locks,
    Provenance,
    Reference,
    Stored,
    exclusive,
)
from goldmatrix.store.packs import read_loose
