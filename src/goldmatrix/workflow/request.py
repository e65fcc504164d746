"""What the user asked for on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

SELECTORS = ("gpu", "cpu", "torch", "build", "cuda", "cudnn", "nccl", "precision", "cell")


@dataclass(frozen=True)
class Request:
    gpu: Sequence[str] = ()
    cpu: Sequence[str] = ()
    torch: Sequence[str] = ()
    build: Sequence[str] = ()
    cuda: Sequence[str] = ()
    cudnn: Sequence[str] = ()
    nccl: Sequence[str] = ()
    precision: Sequence[str] = ()
    cell: Sequence[str] = ()
    all: bool = False
    emulate: bool = False

    python: str | None = None
    runtime: str | None = None
    threads: int | None = None
    timeout: float | None = None

    suite: Sequence[str] = ()
    keyword: Sequence[str] = ()

    matrix: Path | None = None
    golden: Path | None = None
    store: str | None = None
    out: Path | None = None

    require_golden: bool = False
    strict: bool = False
    exact: bool = False

    from_run: Path | None = None
    reason: str = ""
    by: str = ""
    new_reference: bool = False
    dry_run: bool = False

    json: bool = False

    def selectors(self) -> dict[str, Sequence[str]]:
        return {name.replace("cell", "id"): getattr(self, name) for name in SELECTORS if getattr(self, name)}

    def wants_case(self, case_id: str) -> bool:
        return not self.keyword or any(text.lower() in case_id.lower() for text in self.keyword)

    def places(self) -> list[str]:
        """The arguments that another command needs to work on the same things."""
        given = {name: getattr(self, name) for name in ("matrix", "golden", "store", "runtime", "threads")}
        return [
            part for name, value in given.items() if value is not None for part in (f"--{name}", str(value))
        ]
