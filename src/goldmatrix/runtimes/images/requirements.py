"""Gives a ready image the user's requirements, in a folder of the cache that its containers mount."""

import json
import re
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import Launch, alone, last_lines, short_digest
from goldmatrix.runtimes.engines.base import Container
from goldmatrix.runtimes.images.provider import ImageProvider
from goldmatrix.runtimes.images.system import System
from goldmatrix.runtimes.packages import Index, describe_requirements

_SURVEY = """
import importlib.metadata, json, os, sys
packages = [
    dict(name=d.metadata["Name"], version=d.version, requires=d.requires or [],
         extras=d.metadata.get_all("Provides-Extra", []))
    for d in importlib.metadata.distributions() if d.metadata.get("Name") and d.version
]
with open(sys.argv[1], "w") as file:
    json.dump(dict(pythonpath=os.environ.get("PYTHONPATH", ""), packages=packages), file)
"""
_SURVEY_FILE, _PACKAGES_FOLDER = "survey.json", "packages"


class _Package(BaseModel, defer_build=True):
    name: str
    version: str
    requires: list[str]
    extras: list[str]


class _Survey(BaseModel, defer_build=True):
    pythonpath: str
    packages: list[_Package]  # in the order of sys.path


def with_requirements(
    image: Image, requirements: Sequence[str], index: Index, provider: ImageProvider
) -> Container:
    if not requirements:
        return Container(provider.engine, image)
    digest = short_digest([image.id, describe_requirements(requirements), index.ingredients])
    folder = provider.cache / "requirements" / digest
    with alone(folder.with_suffix(".lock"), "these requirements", provider.say):
        if not folder.exists():
            provider.say(f"installing worker.requirements for {image.name}, which later runs reuse")
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
                _install(image, requirements, index, provider, Path(scratch)).rename(folder)
    pythonpath = json.loads((folder / _SURVEY_FILE).read_bytes())["pythonpath"]
    return Container(provider.engine, image, folder / _PACKAGES_FOLDER, pythonpath)


def _install(
    image: Image, requirements: Sequence[str], index: Index, provider: ImageProvider, scratch: Path
) -> Path:
    system, log = System.of(image, provider), provider.log
    result, wheels = scratch / "result", scratch / "wheels"
    (result / _PACKAGES_FOLDER).mkdir(parents=True)
    launch = Launch(["-c", _SURVEY, str(result / _SURVEY_FILE)], Path("/"), log, writable=[result])
    if not Container(provider.engine, image).run(launch):
        raise UnavailableError(f"python3 can't list the packages of {image.name}:{last_lines(log, 3)}")
    survey = _Survey.model_validate_json((result / _SURVEY_FILE).read_bytes())

    # pip runs outside the image, so empty wheels tell it what is there already and must stay.
    stand_ins = [_stand_in(package, scratch) for package in _kept(survey.packages, requirements)]
    if not index.run([*system.download(wheels), *map(str, stand_ins), *requirements], log).worked:
        raise UnavailableError(
            f"pip can't add worker.requirements to {image.name}. Its torch can't be replaced, and "
            f"its other packages only by a requirement that names them:{last_lines(log)}"
        )
    system.complete(wheels, requirements, index, log)
    if added := sorted({path.name for path in wheels.glob("*.whl")} - {path.name for path in stand_ins}):
        files = [str(wheels / name) for name in added]
        index.require([*system.install(result / _PACKAGES_FOLDER), *files], "worker.requirements", log)
    return result


def _kept(packages: Sequence[_Package], requirements: Sequence[str]) -> list[_Package]:
    """All of the image's packages, but those that a requirement asks for in another version."""
    kept: dict[str, _Package] = {}
    for package in reversed(packages):
        try:
            Version(package.version)
        except InvalidVersion:  # some distributions' own
            continue
        kept[canonicalize_name(package.name)] = package
    for text in requirements:
        try:
            wanted = Requirement(text)
        except InvalidRequirement:  # a path
            continue
        name = canonicalize_name(wanted.name)
        if name in kept and name != "torch":
            fits = wanted.specifier.contains(kept[name].version, prereleases=True)
            if wanted.url or not fits:
                del kept[name]
    return list(kept.values())


def _stand_in(package: _Package, folder: Path) -> Path:
    """It needs nothing, unless an extra of it is asked for."""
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
    try:
        return bool(re.search(r"\bextra ==", str(Requirement(text).marker)))
    except InvalidRequirement:  # pip would refuse the whole wheel
        return False
