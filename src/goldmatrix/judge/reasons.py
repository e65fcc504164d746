"""The sentences that go with a verdict."""

import math
from collections.abc import Iterator, Sequence

from goldmatrix.core.cell import Target
from goldmatrix.core.results import Comparison, Produced
from goldmatrix.core.sentences import MOST_OUTPUTS, counted, some
from goldmatrix.judge.evidence import Evidence

INPUTS_WITHOUT_EDIT = (
    "Its source is the same. If t.tensor or keep_weights got values that torch computed, "
    "their last bits differ between machines: compute them after t.tensor, or load them from a file. "
    "If it draws values in the shape of a result, that shape may be wrong on this stack."
)
SAME_KERNELS = (
    "its reference ran the very kernels under test: it computes in float64 or in integers, "
    "or insists on a narrower dtype. "
    "Give it a formula in reference=, or record it with update-golden on a stack that you trust"
)
OWN_FORMULA = (
    "No reference was stored, so the stack under test computed the formula in reference= on its CPU."
)
SAME_STACK = (
    "The golden was recorded with the same hardware, PyTorch and libraries, so the likely cause is a change "
    "in code or data that the case imports. If that was on purpose, run update-golden with "
    "--new-reference --reason TEXT."
)
FIXED_TOLERANCE = (
    "There is no measurement of how far rounding moves this case's outputs, "
    "so the fixed rule in tolerances.yaml was used."
)
WORSE_THAN_GOLDEN = (
    "The error is small, but over 2.5 times the golden's, and more than the least precise correct kernel "
    "should have. If you accept that loss of precision, run update-golden with --reason TEXT."
)
ONLY_DRAWS = (
    "it returns only what it drew or sampled, and its reference is given those same values. "
    "Return what it computed too, such as the logits. To test the generator itself, set reference=None and "
    "record it"
)
OTHER_SAMPLES = (
    "it sampled other values than when it was recorded, and nothing shows that their odds are the same. "
    "If you trust this stack, record it with update-golden"
)
OTHER_DRAWS = (
    "It got other random values than when it was recorded, so only a reference for its own values judged it."
)
CHANGED_IN_FLOAT64 = (
    "This run got other random values than the recording. But given the recorded ones, today's code doesn't "
    "give the recorded reference in float64, so code or data that the case imports has changed. "
    "If that was on purpose, run update-golden with --new-reference --reason TEXT."
)
HOW_TO_FOLLOW = "Make the case follow t.dtype, or give @case(reference=...) another function or None."
HOW_TO_ALLOW = 'call t.allow("empty") or t.allow("nonfinite") in the case'


def agreement(comparisons: Sequence[Comparison], *, is_bound: bool = False) -> str:
    worst = max(comparison.margin for comparison in comparisons)
    evidence = " and the ".join(dict.fromkeys(comparison.against for comparison in comparisons))
    share = f"at most {worst:.0%}" if is_bound else f"{worst:.0%}"
    return f"agrees with the {evidence}; the largest error is {share} of its limit"


def vagueness(comparisons: Sequence[Comparison], dtype: str) -> str:
    names = some([comparison.output for comparison in comparisons if comparison.inconclusive], MOST_OUTPUTS)
    wider = "run the case in float32, " if dtype in ("float16", "bfloat16") else ""
    return (
        f"{names}: within the limit, but rounding at this precision is so large that this proves little. "
        f"For a sharper test, {wider}return the values from before a step that cancels, "
        "or use fewer layers or steps. 'goldmatrix explain' names the layers that lose the most precision"
    )


def no_limit(names: Sequence[str]) -> str:
    return (
        f"{some(names, MOST_OUTPUTS)}: it has no limit where it differs, since rounding alone may change "
        "its shape, or which of several near ties it selects. Return values that don't depend on that"
    )


def outdated(evidence: Evidence, run: Produced) -> str:
    if evidence.golden and evidence.golden.is_current(run) and evidence.stored is None:
        return "the reference of its golden is no longer in the lock, and it doesn't give what was recorded"
    return "it was edited, and no longer gives what was recorded"


def blank(names: Sequence[str]) -> str:
    return (
        f"{some(names, MOST_OUTPUTS)}: empty, or nothing but NaN and infinity, so no value was compared. "
        f"If that is meant, {HOW_TO_ALLOW}"
    )


def nothing_compared(target: Target) -> str:
    return f"it has no golden for {target} and no reference, so nothing was compared"


def reference_failure(run: Produced) -> str:
    if run.reference_fault_is_ours:
        return (
            f"the case ran, but goldmatrix could not compute its float64 reference: {run.reference_fault}\n"
            "That is no fault of the case. Until it is mended, give @case(reference=...) a formula or None."
        )
    return f"its float64 reference failed: {run.reference_fault}\n{HOW_TO_FOLLOW}"


def no_control(run: Produced) -> str:
    if run.reference_fault:
        return reference_failure(run)
    return (
        "it draws random values in other shapes or with other options than when it was recorded, so nothing "
        "shows that its code is the same. If that is meant, run update-golden with "
        "--new-reference --reason TEXT"
    )


def may_be_the_wrong_side(release: str, what: str) -> str:
    return (
        f"The older torch {release} recorded the {what}, and no independent reference checked it, "
        f"so the {what} may be the wrong side. A formula in reference= would tell."
    )


def unlike_ways(run: Produced, comparisons: Sequence[Comparison]) -> Iterator[str]:
    """A sentence for each call of t.alike in which a later way failed."""

    def of(way: str) -> list[Comparison]:
        return [c for c in comparisons if f"{c.output}.".startswith(f"{way}.")]

    for first, *others in filter(None, run.ways):
        if not (unlike := [repr(way) for way in others if any(c.fault for c in of(way))]):
            continue
        sentence = f"t.alike: {some(unlike)} should give the same values as {first!r}"
        if any(c.fault for c in of(first)):
            yield f"{sentence}, which failed too. They may share the fault."
        elif of(first) and not any(c.is_unchecked or c.inconclusive for c in of(first)):
            yield f"{sentence}, which passed."
        else:
            yield f"{sentence}."


def lost_to_tf32(under_tf32: Sequence[Comparison], in_float32: Sequence[Comparison], precision: str) -> str:
    """More for the reason of an inconclusive case; empty if float32 would do no better."""
    vaguest = max((c for c in under_tf32 if c.inconclusive), key=lambda comparison: comparison.noise)
    noises = [vaguest.noise, *(c.noise for c in in_float32 if c.output == vaguest.output)]
    with_tf32, without = (round(-math.log10(min(1.0, max(noise, 1e-16)))) for noise in noises)
    if without <= with_tf32:
        return ""
    digits = counted(with_tf32, "digit") if with_tf32 else "no digit"
    switches = ["cuda.matmul", "cudnn"] if precision == "tf32" else ["cudnn"]
    return (
        f". TF32 keeps {digits} here, and float32 keeps {without}. "
        f"To turn TF32 off: {'; '.join(f'torch.backends.{name}.allow_tf32 = False' for name in switches)}"
    )
