"""What a suite imports: ``@case`` and ``skip``. It doesn't import torch."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Iterable, Mapping, NamedTuple, NoReturn, TypeVar, overload

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_VARIANTS = 100_000


class DefinitionError(Exception):
    """A case is declared or written in a way that can't work on any stack."""


class Skipped(BaseException):
    """Not an Exception, so that a case's own ``except Exception`` can't swallow it."""


class Definition(NamedTuple):
    function: Callable[..., Any]
    dtypes: tuple[str, ...]
    params: dict[str, tuple[Any, ...]]
    reference: Callable[..., Any] | None
    timeout: float | None

    def variants(self) -> Iterable[tuple[str, dict[str, Any]]]:
        for dtype, *values in itertools.product(self.dtypes, *self.params.values()):
            yield dtype, dict(zip(self.params, values))


def _itself(t: object) -> NoReturn:
    """The default of ``reference``: the case's own function, in float64."""
    raise NotImplementedError


@overload
def case(function: Function, /) -> Function: ...
@overload
def case(
    *,
    dtypes: Iterable[object] = ...,
    params: Mapping[str, Iterable[Any]] | None = ...,
    reference: Callable[..., Any] | None = ...,
    timeout: float | None = ...,
) -> Callable[[Function], Function]: ...
def case(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dtypes: Iterable[object] = ("float32",),
    params: Mapping[str, Iterable[Any]] | None = None,
    reference: Callable[..., Any] | None = _itself,
    timeout: float | None = None,
) -> Any:
    """Declare ``function(t, **params)`` as a case, once for each dtype and each mix of ``params``.

    ``reference`` takes the same arguments and returns the right answer, or is None if there is none.
    ``timeout`` is in seconds.
    """
    names = tuple(str(dtype).lower().replace("torch.", "") for dtype in _values("dtypes", dtypes))
    if not isinstance(params or {}, Mapping):
        raise DefinitionError(f"params must map names to lists of values, not be {params!r}")
    axes = {name: _values(f"params[{name!r}]", values) for name, values in (params or {}).items()}
    count = len(names)
    for values in axes.values():
        count *= len(values)
    if count > MOST_VARIANTS:
        raise DefinitionError(f"this case has {count:,} variants; the limit is {MOST_VARIANTS:,}")
    if reference is not None and not callable(reference):
        raise DefinitionError(f"reference must be a function or None, not {reference!r}")
    if timeout is not None and not (isinstance(timeout, (int, float)) and 0 < timeout < 1e7):
        raise DefinitionError(f"timeout must be a positive number of seconds, not {timeout!r}")

    def declare(target: Any) -> Any:
        if not hasattr(target, "__code__"):
            raise DefinitionError(f"@case decorates a function and takes keywords only, but got {target!r}")
        answer = target if reference is _itself else reference
        target.goldmatrix_case = Definition(target, names, axes, answer, timeout)
        return target

    return declare if function is None else declare(function)


def _values(label: str, given: object) -> tuple[Any, ...]:
    if isinstance(given, (set, frozenset)):
        return _values(label, sorted(given, key=str))
    values = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not values:
        raise DefinitionError(f"{label} is empty, so the case would never run")
    return values


def skip(reason: str) -> NoReturn:
    """End the case as ``skipped``: this build or device can't run it."""
    raise Skipped(reason)
