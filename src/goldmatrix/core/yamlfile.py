"""Reads users' YAML files into pydantic models, and reports each mistake with its line.

Every scalar stays text until a model asks for a number, so ``cudnn: 9.10`` keeps its zero.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError

from goldmatrix.core.errors import UsageError, suggest
from goldmatrix.core.files import read_bytes

MOST_BYTES = 1 << 20
MOST_VALUES = 200_000
MOST_DEPTH = 20

Location = tuple[str | int, ...]
Item = TypeVar("Item")
Model = TypeVar("Model", bound=BaseModel)


def _fold(key: str) -> str:
    return key.strip().lower().replace("-", "_")


class Section(BaseModel):
    """A mapping with fixed keys, in any letter case. A key without a value is a mistake."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        folded = {}
        for key, value in given.items():
            field = cls.model_fields.get(_fold(key))
            if field is None:
                raise key_fault(key, f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
            if _fold(key) in folded:
                raise key_fault(key, f"'{key}' is given twice. Remove one.")
            if value is not None:
                folded[_fold(key)] = value
            elif field.default_factory is None:  # a list or section whose entries are all commented out
                raise key_fault(key, f"'{key}' has no value. Give it one, or remove the key.")
        return folded


def key_fault(key: str, message: str) -> PydanticCustomError:
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _split_commas(given: Any) -> Any:
    return [part.strip() for part in given.split(",")] if isinstance(given, str) else _as_list(given)


Many = Annotated[tuple[Item, ...], BeforeValidator(_as_list)]
"""A list, or one value that stands for a list of one."""

Words = Annotated[tuple[Item, ...], BeforeValidator(_split_commas), Field(min_length=1)]
"""Like Many, but never empty, and ``a, b`` without brackets is two values."""


def one_of(what: str, *choices: str) -> AfterValidator:
    def check(text: str) -> str:
        word = re.sub(r"[\s_-]", "", text.lower())
        if word not in choices:
            raise ValueError(f"unknown {what} '{text}'. {suggest(text, choices)}")
        return word

    return AfterValidator(check)


def format_up_to(newest: int) -> AfterValidator:
    def check(number: int) -> int:
        if not 1 <= number <= newest:
            raise ValueError(f"this goldmatrix reads formats 1 to {newest}, not {number}. Upgrade it.")
        return number

    return AfterValidator(check)


@dataclass(frozen=True)
class Document(Generic[Model]):
    path: Path
    model: Model
    lines: dict[Location, int]

    def place(self, *location: str | int) -> str:
        return _place(self.path, self.lines, location)

    def fault(self, location: Location, message: str) -> UsageError:
        return UsageError(f"{self.place(*location)}: {message}")


def load(path: Path, model: type[Model]) -> Document[Model]:
    reader = _Reader(path)
    data = reader.read(read_bytes(path, MOST_BYTES))
    try:
        return Document(path, model.model_validate({} if data is None else data), reader.lines)
    except ValidationError as error:
        # pydantic also calls a list too short if its only item is wrong. That error would mislead.
        faults = [f for f in error.errors() if f["type"] != "too_short" or not f["input"]]
        messages = dict.fromkeys(_describe(path, reader.lines, fault) for fault in faults[:10])
        raise UsageError("\n".join(messages)) from None


def _place(path: Path, lines: dict[Location, int], location: Location) -> str:
    steps = tuple(_fold(step) if isinstance(step, str) else step for step in location)
    return f"{path}:{next((lines[steps[:n]] for n in range(len(steps), -1, -1) if steps[:n] in lines), 1)}"


def _describe(path: Path, lines: dict[Location, int], fault: Any) -> str:
    location, kind, given = fault["loc"], fault["type"], fault["input"]
    key = next((step for step in reversed(location) if isinstance(step, str)), "the file")
    if kind == "key":
        location, message = (*location, fault["ctx"]["key"]), fault["msg"]
    elif kind == "value_error":
        message = str(fault["ctx"]["error"])
    elif kind == "missing":
        message = f"'{key}' is missing. Add it."
    elif kind == "too_short":
        message = f"'{key}' is empty. Give it a value."
    elif kind in ("model_type", "dict_type"):
        message = f"{key}: expected 'key: value' pairs here, with a space after each colon."
    elif kind == "string_type":
        found = "an empty one" if given is None else "a list or mapping"
        message = f"{key}: expected one value here, not {found}."
    else:
        message = f"{key}: {fault['msg'].replace('Input should be', 'expected')}, but found {given!r:.60}."
    return f"{_place(path, lines, location)}: {message}"


class _Loader(yaml.SafeLoader):
    """PyYAML's pure-Python parser. libyaml is not in every installation, and deep nesting crashes it."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text that is pasted from a web page may be indented with no-break spaces.
        self.buffer = self.buffer.replace("\N{NO-BREAK SPACE}", " ")

    def peek(self, index: int = 0) -> str:
        """YAML allows a tab anywhere but in indentation. PyYAML doesn't, so its scanner is shown a space."""
        character: str = self.buffer[self.pointer + index]
        if character != "\t":
            return character
        line_so_far = self.buffer[self.pointer - self.column : self.pointer + index]
        return " " if self.flow_level or line_so_far.strip() else character


class _Reader:
    def __init__(self, path: Path) -> None:
        self.lines: dict[Location, int] = {}
        self._path, self._values = path, 0

    def read(self, content: bytes) -> Any:
        try:
            documents = [n for n in yaml.compose_all(content, _Loader) if not n.tag.endswith(":null")]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_fault(error) from None
        except yaml.reader.ReaderError as error:
            if error.encoding == "unicode":  # the text was decoded, but YAML forbids this character
                cause, offset = "a control character", content.find(chr(error.character).encode())
            else:
                cause, offset = "not UTF-8 text", error.position
            line = content.count(b"\n", 0, offset)
            raise self._fault(line, f"{cause}. Save the file as plain UTF-8 text.") from None
        except RecursionError:
            raise self._fault(0, f"nested deeper than the limit of {MOST_DEPTH} levels.") from None
        if len(documents) > 1:
            raise self._fault(documents[1].start_mark.line, "a second YAML document. Remove the '---'.")
        return self._convert(documents[0], (), 0) if documents else None

    def _syntax_fault(self, error: yaml.MarkedYAMLError) -> UsageError:
        mark, problem = error.problem_mark or error.context_mark, error.problem or ""
        fix = "Check the indentation, brackets and quotes."
        if "'\\t'" in problem:
            fix = "Indent with spaces, not tabs."
        begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        return self._fault(mark.line if mark else 0, f"not valid YAML: {problem}{begun}. {fix}")

    def _fault(self, line_index: int, message: str) -> UsageError:
        return UsageError(f"{self._path}:{line_index + 1}: {message}")

    def _convert(self, node: yaml.Node, location: Location, depth: int) -> Any:
        line = node.start_mark.line
        self.lines.setdefault(location, line + 1)
        self._values += 1
        if self._values > MOST_VALUES or depth > MOST_DEPTH:
            limits = f"{MOST_VALUES:,} values or {MOST_DEPTH} levels"
            raise self._fault(line, f"with its aliases expanded, the file is past the limit of {limits}.")
        if isinstance(node, yaml.SequenceNode):
            return [self._convert(item, (*location, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth + 1)
        return None if node.tag.endswith(":null") else node.value.strip()

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        first_seen: dict[str, int] = {}
        merges: list[yaml.Node] = []
        for key_node, value in node.value:
            line = key_node.start_mark.line
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._fault(line, "a key must be plain text.")
            key = key_node.value.strip()
            if key in first_seen:
                raise self._fault(line, f"'{key}' was already given on line {first_seen[key]}. Remove one.")
            first_seen[key] = line + 1
            if key_node.tag.endswith(":merge"):
                merges = value.value if isinstance(value, yaml.SequenceNode) else [value]
            else:
                self.lines.setdefault((*location, _fold(key)), line + 1)
                own[key] = self._convert(value, (*location, _fold(key)), depth)
        for merged in merges:
            if not isinstance(merged, yaml.MappingNode):
                raise self._fault(first_seen["<<"] - 1, "'<<' takes an alias of a mapping.")
            taken = set(map(_fold, own))
            own |= {k: v for k, v in self._convert(merged, location, depth).items() if _fold(k) not in taken}
        return own
