"""The one place where a case's text is masked, on its way to the event log and the results."""

from __future__ import annotations

from typing import Any, Callable

from goldmatrix.portable.protocol import Event, event_to_json
from goldmatrix.portable.secrets import Mask, encodable

# The controller matches these against its own, so a variable's value must not change them.
_IDENTIFIERS = {
    "event",
    "case",
    "cases",
    "status",
    "digest",
    "inputs",
    "envelopes",
    "decisions",
    "fingerprint",
}


def masked_json(event: Event, mask: Mask) -> dict[str, Any]:
    return {
        name: value and _each_text(value, encodable if name in _IDENTIFIERS else mask)
        for name, value in event_to_json(event).items()
    }


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_each_text(item, change) for item in value]
    return value
