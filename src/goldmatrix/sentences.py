"""The wording that the judge's reasons and the reports share."""

from collections.abc import Sequence

from goldmatrix.results import Comparison, Element

MOST_OUTPUTS = 6
LOOKS_LIKE_TF32 = "The error is what 11 significand bits give: this looks like TF32, which this cell forbids."
OWN_REFERENCE = (
    "The stack under test computed its own reference, "
    'so "agrees with the reference" can\'t show a logic bug: float64 would share it. '
    "A reference recorded on a stack that you trust would show it, and so would a formula in reference=."
)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def faults(comparisons: Sequence[Comparison]) -> str:
    """A line for each output that failed: against its golden, or else its reference."""
    failed: dict[str, Comparison] = {}
    for comparison in comparisons:
        if comparison.fault:
            failed.setdefault(comparison.output, comparison)
    lines = [f"{name}: {fault(comparison)}" for name, comparison in list(failed.items())[:MOST_OUTPUTS]]
    if len(failed) > MOST_OUTPUTS:
        lines.append(f"and {counted(len(failed) - MOST_OUTPUTS, 'more output')}")
    return "\n".join(lines)


def fault(c: Comparison, expected_from: str = "") -> str:
    against = expected_from or c.against
    if c.fault == "missing":
        return f"the {against} has this output, but the case didn't return it"
    if c.fault == "extra":
        return f"the {against} has no such output"
    if c.worst is None:
        return f"{c.fault} {c.found}, {against} {c.wanted}"
    if c.past:
        what = (
            "past the limit, with NaN or infinity out of place"
            if c.fault == "nonfinite"
            else "past the limit"
        )
        extent = f"{c.past:,} of {counted(c.elements, 'element')} {what}"
    elif c.bias_margin > max(1, c.rms_margin):
        elements = counted(c.elements, "element")
        extent = (
            f"the errors of {elements} have a common sign: their mean is {c.bias_margin:.3g} times its limit"
        )
    else:
        extent = f"the RMS error of {counted(c.elements, 'element')} is {c.rms_margin:.3g} times its limit"
    actual, expected = _apart(c.worst)
    return f"{extent}; worst at {c.worst.index}: {actual}, {against} {expected}, limit {c.worst.limit:.2g}"


def _apart(element: Element) -> tuple[str, str]:
    """Both values, with enough digits to tell them apart."""
    a, b = element.actual, element.expected
    if isinstance(a, int) and isinstance(b, int):
        return str(a), str(b)
    digits = next((n for n in range(4, 17) if f"{a:.{n}g}" != f"{b:.{n}g}"), 16) + 1
    return f"{a:.{digits}g}", f"{b:.{digits}g}"
