"""What the user asked for on the command line."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from goldmatrix.errors import UsageError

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

    runner: Sequence[str] = ()
    here: bool = False
    shards: int | None = None
    shard: str = ""
    each_node: bool = False
    resume: bool = False
    slim: bool = False

    # Only for jobs.
    done: frozenset[str] = frozenset()  # the cases that an earlier job has judged
    only: frozenset[str] = frozenset()
    repeats: int = 1

    python: Sequence[str] = ()
    module: Sequence[str] = ()
    prefix: Path | None = None
    runtime: str | None = None
    threads: int | None = None
    timeout: float | None = None
    pass_env: Sequence[str] = ()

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

    run: Path = Path()
    case: str = ""

    runs: Sequence[Path] = ()
    expect: Path | None = None

    a: Path = Path()
    b: Path = Path()
    rtol: float | None = None
    atol: float | None = None

    target: Sequence[str] = ()
    revisions: Sequence[str] = ()
    bundle: Path = Path()
    replace: bool = False
    grace: float = 30
    delete: bool = False
    not_shared: bool = False

    rebuild: bool = False
    no_pull: bool = False
    json: bool = False

    def selectors(self) -> dict[str, Sequence[str]]:
        return {name: getattr(self, name) for name in SELECTORS if getattr(self, name)}

    def wants_case(self, case_id: str) -> bool:
        if case_id in self.done or (self.only and case_id not in self.only):
            return False
        if self.shard:
            # By its id alone, so that every case has one shard, whatever else each job finds.
            number, total = map(int, self.shard.split("/"))
            if int.from_bytes(hashlib.sha256(case_id.encode()).digest()[:8]) % total != number - 1:
                return False
        return not self.keyword or any(text.lower() in case_id.lower() for text in self.keyword)

    def require_keywords(self, names: Collection[str], what: str) -> None:
        """Each -k must be part of one of ``names``. ``what`` words one of those, such as "case's id"."""
        for text in self.keyword:
            if not any(text.lower() in name.lower() for name in names):
                raise UsageError(f"-k '{text}' is part of no {what}.")

    @property
    def is_part(self) -> bool:
        """Whether other jobs have the rest of the cell's cases."""
        return bool(self.shard or self.done or self.only)

    def over(self, rerun: Sequence[str]) -> "Request":
        """What a cell's ``rerun`` arguments ask for, but here, and with this request's places and limits."""
        options = [part for part in rerun if part != "--emulate"]
        given = {
            flag.removeprefix("--"): value for flag, value in zip(options[::2], options[1::2], strict=False)
        }
        recorded: dict[str, Any] = {
            name: [given[name]] for name in (*SELECTORS, "runner", "python", "module") if name in given
        }
        recorded |= {name: given[name] for name in ("store", "runtime") if name in given}
        recorded |= {name: Path(given[name]) for name in ("matrix", "golden") if name in given}
        recorded |= {"threads": int(given["threads"])} if given.get("threads", "").isdecimal() else {}
        own = {name: getattr(self, name) for name in ("matrix", "golden", "store", "runtime", "timeout")}
        return Request(
            emulate="--emulate" in rerun,
            here=True,
            pass_env=[*self.pass_env, *(listed([given["pass-env"]]) if "pass-env" in given else ())],
            **recorded | {name: value for name, value in own.items() if value},
        )

    def places(self) -> list[str]:
        """The arguments that another command needs to work on the same things."""
        passed = ["--pass-env", ",".join(self.pass_env)] if self.pass_env else []
        return [*self.arguments("matrix", "golden", "store", "runtime", "threads"), *passed]

    def arguments(self, *names: str) -> list[str]:
        """These fields, as the command line gives them."""
        words = []
        for name in names:
            flag, value = "-k" if name == "keyword" else f"--{name.replace('_', '-')}", getattr(self, name)
            if value is True:
                words.append(flag)
            elif value:
                words += [
                    w
                    for item in (value if isinstance(value, list | tuple) else [value])
                    for w in (flag, str(item))
                ]
        return words


def listed(given: Sequence[str]) -> list[str]:
    """The values of an option that repeats, and takes lists."""
    return [part.strip() for text in given for part in text.split(",")]
