"""The groups of options that several commands share. Each command's own class builds on them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, dataclass_transform

from goldmatrix.core.errors import UsageError

SELECTORS = (
    *("gpu", "cpu", "torch", "build", "install", "cuda", "cudnn", "nccl", "rocm"),
    *("precision", "partition", "cell"),
)
# The fields whose option has another name.
_FLAGS = {"keyword": "-k", "imports": "--import", "duration": "--for", "from_run": "--from", "case": "CASE"}

Class = TypeVar("Class")


def listed(given: Sequence[str]) -> list[str]:
    """The values of an option that may be repeated, and may hold a list: --gpu a100,h100 --gpu l4."""
    return [part.strip() for text in given for part in text.split(",")]


def pairs_of(rerun: Sequence[str]) -> list[tuple[str, str]]:
    """The options that select a cell again, each with its value. Only --emulate has none."""
    words = [word for word in rerun if word != "--emulate"]
    return list(zip(words[::2], words[1::2], strict=False))


def flag_of(field: str) -> str:
    return _FLAGS.get(field, f"--{field.replace('_', '-')}")


@dataclass_transform(kw_only_default=True, frozen_default=True)
def options_class(cls: type[Class]) -> type[Class]:
    """A frozen dataclass. Every start makes a dozen of these, so they get no methods that nothing calls."""
    return dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)


@options_class
class Options:
    """A field has the name of its option: ``pass_env`` is --pass-env."""

    def arguments(self, *names: str) -> list[str]:
        """The command line that would set these fields."""
        words = []
        for name in names:
            flag, value = flag_of(name), getattr(self, name)
            if value is True:
                words.append(flag)
            elif value:
                for item in value if isinstance(value, list | tuple) else [value]:
                    words += [flag, str(item)]
        return words


@options_class
class ProjectOptions(Options):
    matrix: Path | None = None
    golden: Path | None = None
    store: str | None = None
    history: str | None = None
    no_history: bool = False
    pass_env: Sequence[str] = ()


@options_class
class Keywords(Options):
    keyword: Sequence[str] = ()

    def matches(self, name: str) -> bool:
        return not self.keyword or any(text.lower() in name.lower() for text in self.keyword)

    def require_keywords(self, names: Collection[str], what: str) -> None:
        """Each -k must be part of one of ``names``. ``what`` says what those are, such as "case's id"."""
        for text in self.keyword:
            if not any(text.lower() in name.lower() for name in names):
                raise UsageError(f"-k '{text}' is part of no {what}.")


@options_class
class Selectors(Options):
    gpu: Sequence[str] = ()
    cpu: Sequence[str] = ()
    torch: Sequence[str] = ()
    build: Sequence[str] = ()
    cuda: Sequence[str] = ()
    cudnn: Sequence[str] = ()
    nccl: Sequence[str] = ()
    rocm: Sequence[str] = ()
    install: Sequence[str] = ()
    partition: Sequence[str] = ()
    precision: Sequence[str] = ()
    cell: Sequence[str] = ()
    runner: Sequence[str] = ()
    all: bool = False

    def selectors(self) -> dict[str, Sequence[str]]:
        return {name: getattr(self, name) for name in SELECTORS if getattr(self, name)}
