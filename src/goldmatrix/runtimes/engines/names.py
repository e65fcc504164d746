"""The names of images, read as Docker reads them."""

import re
from collections.abc import Iterable

# No engine takes a name under it for one on a public registry.
NO_REGISTRY = "localhost/goldmatrix"


def qualified(name: str) -> str:
    """With its registry, which Podman would otherwise guess or ask for."""
    first, slash, _ = name.partition("/")
    if slash and (first == "localhost" or re.search("[.:]", first)):
        return name
    return f"docker.io/{name}" if slash else f"docker.io/library/{name}"


def repository_of(name: str) -> str:
    return re.sub(r":[^/]*$", "", qualified(name).partition("@")[0])


def digest_among(references: Iterable[str] | None, name: str) -> str:
    """An engine knows an image by a digest for each repository that holds it."""
    known = (r for r in (name, *(references or ())) if "@" in r and repository_of(r) == repository_of(name))
    return next(known, "").partition("@")[2]
