"""Parses image names by Docker's rules."""

import re
from collections.abc import Iterable

# The prefix of our images if no registry is set. No engine looks for such a name on a public registry.
NO_REGISTRY = "localhost/goldmatrix"


def qualified(name: str) -> str:
    """Adds the registry to a name. Podman would otherwise guess it, or prompt for it."""
    first, slash, _ = name.partition("/")
    if slash and (first == "localhost" or re.search("[.:]", first)):
        return name
    return f"docker.io/{name}" if slash else f"docker.io/library/{name}"


def repository_of(name: str) -> str:
    return re.sub(r":[^/]*$", "", qualified(name).partition("@")[0])


def digest_among(references: Iterable[str] | None, name: str) -> str:
    """Picks the digest for ``name``'s repository. An image has one for each repository that holds it."""
    known = (r for r in (name, *(references or ())) if "@" in r and repository_of(r) == repository_of(name))
    return next(known, "").partition("@")[2]
