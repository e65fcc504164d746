"""Gets an image from this machine, or else from the registry, or else by building it.

A recipe says how to build an image on a base image. The image's tag holds a digest of the recipe's
ingredients and the base's content id, so a change to either gives another tag.
"""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from goldmatrix.core.errors import UnavailableError
from goldmatrix.core.files import write_text
from goldmatrix.core.results import Image
from goldmatrix.runtimes.base import Say, last_lines, locked, short_digest
from goldmatrix.runtimes.engines.apptainer import Apptainer, is_sif
from goldmatrix.runtimes.engines.base import Builder, Engine
from goldmatrix.runtimes.engines.names import NO_REGISTRY
from goldmatrix.runtimes.engines.registry import look_up
from goldmatrix.runtimes.process import Ran

RECIPE_LABEL = "org.goldmatrix.recipe"
BASE_LABEL = "org.goldmatrix.base"
# What Docker and Podman print once the registry has given them the image's manifest.
_ANSWERED = re.compile("Pulling from |Getting image source signatures|Copying blob")
# Registries deny access to a repository that doesn't exist yet.
_ABSENT = re.compile(
    r"(manifest|name)[ _]unknown|(?<!file )not[ _]found|(?<!permission )denied|unauthorized", re.IGNORECASE
)


class Recipe(Protocol):
    @property
    def title(self) -> str:
        """The repository and the start of the tag, such as pip:torch2.13.0-cpu."""

    @property
    def base(self) -> str: ...

    @property
    def ingredients(self) -> Mapping[str, Any]:
        """Everything that decides the image, except the base's content. It holds no secret."""

    def build(self, provider: "ImageProvider", name: str, labels: Mapping[str, str]) -> None: ...


def image_name(recipe: Recipe, registry: str, base_content: str) -> str:
    """Without ``base_content``, the name points to the image that was last pushed for this recipe."""
    name = f"{registry or NO_REGISTRY}/{recipe.title}-{short_digest(recipe.ingredients)}"
    return f"{name}-{base_content}" if base_content else name


def known_content(base: str, builders: Sequence[Builder], cache: Path) -> str:
    """The base's content id as this machine last saw it. Empty if unknown, or if the name has a digest."""
    if "@" in base:
        return ""
    with contextlib.suppress(OSError):
        if is_sif(base):
            with Path(base).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
        holder, image = _find_in_builders(base, builders)
        return holder.content_of(image) if holder and image else _content_file(base, cache).read_text()
    return ""


def _content_file(base: str, cache: Path) -> Path:
    return cache / "bases" / short_digest(base)


def _find_in_builders(name: str, builders: Sequence[Builder]) -> tuple[Builder | None, Image | None]:
    for builder in builders:
        with contextlib.suppress(UnavailableError):  # a cluster may have a Podman that can't start
            if image := builder.find(name):
                return builder, image
    return None, None


def _may_move(name: str) -> bool:
    """Whether a registry could point this name to another image."""
    return not (is_sif(name) or "@" in name or name.startswith("localhost/"))


def recipe_of(image: Image) -> Any:
    try:
        return json.loads(image.labels.get(RECIPE_LABEL, "{}"))
    except ValueError:
        return {}


def _checked(image: Image | None, recipe: Recipe, name: str, base_content: str) -> Image:
    if (
        image is None
        or short_digest(recipe_of(image)) != short_digest(recipe.ingredients)
        or (base_content and image.labels.get(BASE_LABEL) != base_content)
    ):
        raise UnavailableError(
            f"{name} was not made from the recipe that its tag stands for. "
            "'goldmatrix images build --rebuild' replaces it"
        )
    return image


@dataclass(frozen=True)
class ImageProvider:
    engine: Engine
    builders: Sequence[Builder]  # the engine itself, or for Apptainer those whose images it can convert
    cache: Path
    log: Path
    say: Say
    rebuild: bool = False  # reuse no image and no wheel, and pull the base again
    asks_registry: bool = True
    # Content ids by engine and base. Each is looked up once, so that all cells of a run get the same base.
    base_contents: dict[tuple[str, str], str] = field(default_factory=dict)

    def obtain(self, recipe: Recipe, registry: str) -> Image:
        content = self.base_content(recipe.base)
        name = image_name(recipe, registry, content)
        with self.locked(name):
            if not content and _may_move(recipe.base) and not self.rebuild:
                self._refresh(name)  # the registry may have an image on a newer base
            image = None if self.rebuild else self._local(name)
            if not (image or self.rebuild) and registry and self.asks_registry:
                image = self._pull_if_there(name, "'goldmatrix images build --no-pull' builds it here")
            if image is None:
                older, ingredients = self.engine.find(name), json.dumps(recipe.ingredients, sort_keys=True)
                recipe.build(self, name, {RECIPE_LABEL: ingredients, BASE_LABEL: content})
                image = self._local(name, outdated=older)
        return _checked(image, recipe, name, content)

    def base_content(self, name: str) -> str:
        """The base's current content id, from its registry or else from this machine."""
        key = self.engine.name, name
        if key not in self.base_contents:
            with self.locked(name):
                published = self._update_base(name) if _may_move(name) else ""
                self.base_contents[key] = published or known_content(name, self.builders, self.cache)
                if self.base_contents[key]:
                    write_text(_content_file(name, self.cache), self.base_contents[key])
        return self.base_contents[key]

    def ready(self, name: str) -> Image:
        """Gets an image that goldmatrix doesn't build."""
        with self.locked(name):
            self._refresh(name)
            return self._local(name) or self._pulled(name)

    def base(self, name: str, hint: str) -> Image:
        """Gets a base image. Call ``base_content`` first, which updates it."""
        with self.locked(name):
            return self._local(name) or self._pulled(name, "the base image", hint)

    def pull(self, name: str) -> Image:
        with self.locked(name):
            return self._pulled(name)

    def push(self, recipe: Recipe, registry: str) -> Image:
        content = known_content(recipe.base, self.builders, self.cache)
        name = image_name(recipe, registry, content)
        if not isinstance(self.engine, Builder):
            raise UnavailableError("Apptainer can't push. Push from Docker or Podman, or copy the SIF")
        if not (image := self.engine.find(name)):
            raise UnavailableError(f"{self.engine.name} has no {name}. Run 'goldmatrix images build' first")
        _checked(image, recipe, name, content)
        self.say(f"pushing {name}")
        output = self.require(self.engine.push(name, self.log), f"can't push {name}")
        if content:  # a second name, for machines that reach this registry but not the base's
            latest = image_name(recipe, registry, "")
            self.require(self.engine.push_as(image, latest, self.log), f"can't push {latest}")
        return image.model_copy(update={"digest": re.findall("sha256:[0-9a-f]{64}", output)[-1]})

    def with_builder(self) -> "ImageProvider":
        if isinstance(self.engine, Builder):
            return self
        if not self.builders:
            raise UnavailableError(
                "a source build needs Docker or Podman. Set images.registry, and run "
                "'goldmatrix images build' and 'goldmatrix images push' on a machine that has one"
            )
        return replace(self, engine=self.builders[0])

    def require(self, ran: Ran, failure: str, hint: str = "") -> str:
        if ran.worked:
            return ran.output
        steps = re.findall(r"(?im)^(?:\[\d+/\d+\] )?step \d+/\d+ ?: (.{0,100})", ran.output)
        where = f" at '{steps[-1].strip()}'" if steps else ""
        raise UnavailableError(f"{failure}{where}{f'. {hint}' if hint else ''}:{last_lines(self.log)}")

    def locked(self, name: str) -> contextlib.AbstractContextManager[object]:
        return locked(self.cache / "locks" / short_digest([self.engine.name, name]), name, self.say)

    def _local(self, name: str, outdated: Image | None = None) -> Image | None:
        """The image on this machine. For Apptainer, a builder's image is converted if need be."""
        found = self.engine.find(name)
        if not isinstance(self.engine, Apptainer):
            return found
        if found == outdated:
            found = None
        if is_sif(name) or (found and not found.converted_from):
            return found
        holder, original = _find_in_builders(name, self.builders)
        if holder is None or original is None or (found and found.converted_from == original.id):
            return found
        self.say(f"making a SIF of {holder.name}'s {name}, which later runs reuse")
        self.require(self.engine.convert(original, holder, self.log), f"can't make a SIF of {name}")
        return self.engine.find(name)

    def _update_base(self, name: str) -> str:
        """Updates a base image. Returns its content id if no builder has the image, and "" otherwise."""
        holder, image = _find_in_builders(name, self.builders)
        if isinstance(self.engine, Builder) and image is None:
            self._try_to_pull(self.engine, name)  # any image on this base needs its layers anyway
            return ""
        if holder and self.rebuild and self.asks_registry:
            replace(self, engine=holder)._pull_if_there(name, "--no-pull uses the local base image")
            return ""
        self._refresh(name)
        if holder or not self.asks_registry:
            return ""
        try:
            return look_up(name).content
        except UnavailableError as error:
            self.say(f"{error}, so a newer image may be missed")
            return ""

    def _refresh(self, name: str) -> None:
        """Pulls an image again if it came from a registry, and its tag now points to another image."""
        if not (self.asks_registry and _may_move(name)):
            return
        holder, original = _find_in_builders(name, self.builders)
        # An image with no digest was built on this machine, so a pull must not replace it.
        if holder and original and original.digest:
            self._try_to_pull(holder, name)
        sif = self.engine.find(name) if isinstance(self.engine, Apptainer) else None
        if sif is None or (sif.converted_from and (holder or not sif.digest)):
            return
        try:
            has_moved = look_up(name).digest != sif.digest
        except UnavailableError as error:
            self.say(f"{error}, so the cached SIF is used")
            return
        if has_moved:
            self._pulled(name)

    def _try_to_pull(self, engine: Builder, name: str) -> None:
        self.say(f"asking its registry for {name}")
        ran = engine.pull(name, self.log)
        if ran.worked or _ANSWERED.search(ran.output):
            self.require(ran, f"can't pull {name}")  # a pull that broke off means that ours is out of date
        else:
            self.say(f"can't get {name} from its registry, so a newer image may be missed")

    def _pull_if_there(self, name: str, hint: str) -> Image | None:
        self.say(f"pulling {name}")
        ran = self.engine.pull(name, self.log)
        if not ran.worked and (absent := _ABSENT.search(ran.output)):
            self.say(f"the registry answers '{absent.group().lower()}'")
            return None
        self.require(ran, f"can't pull {name}", hint)
        return self.engine.find(name)

    def _pulled(self, name: str, what: str = "the image", hint: str = "") -> Image:
        if not is_sif(name):
            self.say(f"pulling {name}")
            self.require(self.engine.pull(name, self.log), f"can't pull {what} {name}", hint)
        if image := self.engine.find(name):
            return image
        raise UnavailableError(f"{self.engine.name} finds no image {name}")
