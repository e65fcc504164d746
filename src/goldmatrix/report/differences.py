"""A sentence for each kind of difference."""

import math

from goldmatrix.core.results import Comparison, Difference
from goldmatrix.core.sentences import counted

_FORMATS = {**dict.fromkeys((10, 11, 12), "TF32 or float16"), **dict.fromkeys((7, 8, 9), "bfloat16")}


def bits_left(relative: float) -> int:
    """Rounding to n bits leaves an RMS error of about 2^-(n+1)."""
    return max(0, round(-math.log2(relative) - 1)) if 0 < relative < math.inf else 0


def kind_sentence(comparison: Comparison, expected: str = "should be") -> str:
    """It is empty if only the outputs' names, shapes or dtypes differ, which ``fault`` says in full."""
    difference = comparison.difference
    if difference is None or difference.kind == "structure":
        return ""
    bits, where = bits_left(difference.relative), _pattern(difference)
    factor = format(1 + difference.amount, ".7g" if abs(difference.amount) > 1e-5 else ".10g")
    like = f", as {_FORMATS[bits]} would leave" if bits in _FORMATS else ""
    within = f"{comparison.margin:.0%} of the limit"
    if difference.kind == "rounding" and not difference.relative:
        return "none"
    return {
        "rounding": f"rounding: {within}, with {counted(bits, 'significand bit')} left",
        "ill-conditioning": (
            f"ill-conditioning: {within}, but honest rounding alone is {comparison.noise:.0%} of the output"
        ),
        "precision": f"reduced precision: {counted(bits, 'significand bit')} left{like}",
        "elements": f"a few wrong elements: {comparison.past:,} of {comparison.elements:,}{where}",
        "scale": f"a scale: the values are {factor} times what they {expected}",
        "offset": f"an offset: the values are off by {difference.amount:+.3g}",
        "nonfinite": f"NaN or infinity out of place: {counted(int(difference.amount), 'element')}{where}",
        "widespread": f"wrong throughout: the error is {difference.relative:.0%} of the output{where}",
    }[difference.kind]


def _pattern(difference: Difference) -> str:
    """The box that holds all the wrong elements, if it leaves out much of the output."""
    shape, spans = difference.shape, difference.spans
    if not spans or math.prod(last - first + 1 for first, last in spans) > math.prod(shape) / 2:
        return ""
    if all(first == last for first, last in spans):
        return f", at {[first for first, _ in spans]}"
    narrow = [side for side, (first, last) in enumerate(spans) if last - first + 1 <= shape[side] / 2]
    texts = (
        ":" if (a, b + 1) == (0, n) else str(a) if a == b else f"{a}:{b + 1}"
        for (a, b), n in zip(spans, shape, strict=True)
    )
    box = f"[{', '.join(texts)}]"
    if len(narrow) != 1 or (side := narrow[0]) < len(shape) - 2:
        return f", all in {box}"
    first, last = spans[side]
    noun = "element" if len(shape) == 1 else "column" if side == len(shape) - 1 else "row"
    end = "last" if last == shape[side] - 1 else "first" if first == 0 else ""
    amount = noun if first == last else counted(last - first + 1, noun)
    return f", all in the {end} {amount}, {box}" if end else f", all in {box}"
