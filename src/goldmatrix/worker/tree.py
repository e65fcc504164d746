"""Walks nested dicts, lists and tuples. Everything else in them is a leaf."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Iterator, TypeVar

Leaf = TypeVar("Leaf")


def named_leaves(
    tree: object, name: str = "", is_leaf: Callable[[object], bool] = lambda _: False
) -> Iterator[tuple[str, object]]:
    """Each leaf with its path, such as ``grads.0``. Outputs get these names."""
    if isinstance(tree, (list, tuple, Mapping)) and not is_leaf(tree):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from named_leaves(item, f"{name}.{key}" if name else str(key), is_leaf)
    else:
        yield name, tree


def leaves(tree: object, kind: type[Leaf]) -> list[Leaf]:
    """Dispatch modes call this for every operator, so it builds no names and skips integers early."""
    if isinstance(tree, kind):
        return [tree]
    items = tree if isinstance(tree, (list, tuple)) else tree.values() if isinstance(tree, Mapping) else ()
    return [leaf for item in items if not isinstance(item, int) for leaf in leaves(item, kind)]


def map_leaves(change: Callable[[Leaf], object], tree: Any, kind: type[Leaf], keys: bool = False) -> Any:
    """A copy in which each leaf of this ``kind`` is changed, and with ``keys``, each such key too."""
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, (list, tuple)):
        items = [map_leaves(change, item, kind, keys) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        names = map_leaves(change, list(tree), kind) if keys else tree
        return dict(zip(names, map_leaves(change, list(tree.values()), kind, keys)))
    return tree
