"""The one place where a case's text is masked, on its way to the event log and the results."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, TypeVar

from goldmatrix.logins import Mask, encodable
from goldmatrix.protocol import Event

AnyEvent = TypeVar("AnyEvent", bound=Event)

# The controller matches these against its own, so a variable's value must not change them.
_IDENTIFIERS = {"case", "cases", "status", "digest", "inputs", "envelopes", "decisions", "fingerprint"}


def masked(event: AnyEvent, mask: Mask) -> AnyEvent:
    fields = {
        name: _each_text(value, encodable if name in _IDENTIFIERS else mask)
        for name, value in vars(event).items()
        if value
    }
    return dataclasses.replace(event, **fields)


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_each_text(item, change) for item in value]
    return value
