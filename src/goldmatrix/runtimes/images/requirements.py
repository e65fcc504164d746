"""Adds worker.requirements to a ready image, by installing them in a cached folder that it mounts."""

import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import scratch_folder
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import Launch, last_lines, locked, short_digest
from goldmatrix.runtimes.engines.base import Container
from goldmatrix.runtimes.images.provider import ImageProvider
from goldmatrix.runtimes.images.system import System, parse_requirement
from goldmatrix.runtimes.packages import Index, describe_requirements

_LIST_PACKAGES = """
import importlib.metadata, json, os, sys
packages = [
    dict(name=d.metadata["Name"], version=d.version, requires=d.requires or [],
         extras=d.metadata.get_all("Provides-Extra", []))
    for d in importlib.metadata.distributions() if d.metadata.get("Name") and d.version
]
with open(sys.argv[1], "w") as file:
    json.dump(dict(pythonpath=os.environ.get("PYTHONPATH", ""), packages=packages), file)
"""
_LISTING_FILE, _PACKAGES_FOLDER = "survey.json", "packages"  # existing caches have these names


class _Package(NamedTuple):
    name: str
    version: str
    requires: list[str]
    extras: list[str]


def with_requirements(
    image: Image, requirements: Sequence[str], index: Index, provider: ImageProvider
) -> Container:
    if not requirements:
        return Container(provider.engine, image)
    digest = short_digest([image.id, describe_requirements(requirements), index.ingredients])
    folder = provider.cache / "requirements" / digest
    with locked(folder.with_suffix(".lock"), "these requirements", provider.say):
        if not folder.exists():
            provider.say(f"installing worker.requirements for {image.name}, which later runs reuse")
            with scratch_folder(folder.parent, ".partial-") as scratch:
                _install(image, requirements, index, provider, scratch).rename(folder)
    pythonpath = json.loads((folder / _LISTING_FILE).read_bytes())["pythonpath"]
    return Container(provider.engine, image, folder / _PACKAGES_FOLDER, pythonpath)


def _install(
    image: Image, requirements: Sequence[str], index: Index, provider: ImageProvider, scratch: Path
) -> Path:
    system, log = System.of(image, provider), provider.log
    result, wheels = scratch / "result", scratch / "wheels"
    (result / _PACKAGES_FOLDER).mkdir(parents=True)
    launch = Launch(["-c", _LIST_PACKAGES, str(result / _LISTING_FILE)], Path("/"), log, writable=[result])
    if not Container(provider.engine, image).run(launch):
        raise UnavailableError(f"python3 can't list the packages of {image.name}:{last_lines(log, 3)}")
    packages = [_Package(**row) for row in json.loads((result / _LISTING_FILE).read_bytes())["packages"]]

    # pip runs outside the image, so empty wheels tell it which packages are there already and must stay.
    stubs = [_stub_wheel(package, scratch) for package in _kept(packages, requirements)]
    if not index.run([*system.download(wheels), *map(str, stubs), *requirements], log).worked:
        raise UnavailableError(
            f"pip can't add worker.requirements to {image.name}. Its torch can't be replaced, and "
            f"its other packages only by a requirement that names them:{last_lines(log)}"
        )
    system.add_missing(wheels, requirements, index, log)
    if added := sorted({path.name for path in wheels.glob("*.whl")} - {path.name for path in stubs}):
        files = [str(wheels / name) for name in added]
        index.require([*system.install(result / _PACKAGES_FOLDER), *files], "worker.requirements", log)
    return result


def _kept(packages: Sequence[_Package], requirements: Sequence[str]) -> list[_Package]:
    kept: dict[str, _Package] = {}
    for package in reversed(packages):  # the first on sys.path wins
        try:
            Version(package.version)
        except InvalidVersion:  # some Linux distributions ship such packages
            continue
        kept[canonicalize_name(package.name)] = package
    for wanted in filter(None, map(parse_requirement, requirements)):
        name = canonicalize_name(wanted.name)
        if name in kept and name != "torch":
            fits = wanted.specifier.contains(kept[name].version, prereleases=True)
            if wanted.url or not fits:
                del kept[name]
    return list(kept.values())


def _stub_wheel(package: _Package, folder: Path) -> Path:
    """An empty wheel with the package's name and version. Only its extras have dependencies."""
    stem = f"{canonicalize_name(package.name).replace('-', '_')}-{Version(package.version)}"
    metadata = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
    metadata += [f"Provides-Extra: {extra}" for extra in package.extras]
    metadata += [f"Requires-Dist: {text}" for text in package.requires if _is_of_an_extra(text)]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\n")
    return path


def _is_of_an_extra(text: str) -> bool:
    requirement = parse_requirement(text)  # an invalid one would make pip refuse the whole wheel
    return bool(requirement and re.search(r"\bextra ==", str(requirement.marker)))
