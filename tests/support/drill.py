"""Kills, races, full disks and a bad network. Nothing may be lost, and nothing may pass falsely.

Each exercise asserts that after every trial, and counts how the trials ended.
"""

import contextlib
import json
import os
import random
import shutil
import signal
import time
from collections import Counter

from goldmatrix.goldens.verify import verify
from goldmatrix.store import Archive, Locks, open_store
from support import servers
from support.workspace import Workspace

CASES = 8
SUITE = f"""
@case(params={{"n": range({CASES})}})
def scaled(t, n):
    return t.randn(100_000) * GAIN * planted()
"""
UPDATE = ["update-golden", "--from", "../edited", "--reason", "a new gain"]


class Drill:
    """A project whose goldens are in a bucket, and a run of an edited suite that would replace them all."""

    def __init__(self, folder, bucket, seed=0):
        self.folder, self.bucket, self.random = folder, bucket, random.Random(seed)
        self.original = Workspace(folder / "original")
        self.original.suite("GAIN = 3", SUITE)
        self.original("update-golden", "--store", bucket.url).expect(0)
        shutil.move(self.original.folder / "runs/latest/results.json", folder / "passed.json")
        shutil.rmtree(self.original.folder / "runs")
        editor = self._trial()
        editor.suite("GAIN = 5", SUITE)
        editor("update-golden", "--dry-run", "--reason", "x", "--out", folder / "edited").expect(0)
        self.old = self._digests(editor)
        start = time.monotonic()
        editor(*UPDATE).expect(0, f"{CASES} replaced")
        self.update_seconds, self.new = time.monotonic() - start, self._digests(editor)

    def _trial(self, parent=None):
        """With an empty cache, and a store that has only the original packs."""
        parent = parent or self.folder
        for name in ("trial", "cache"):
            shutil.rmtree(parent / name, ignore_errors=True)
        pinned = "".join(self.original.locks().values())
        for key in self.bucket.keys():  # noqa: SIM118
            if key.removeprefix("goldens/")[:64] not in pinned:
                self.bucket.client.delete_object(Bucket=self.bucket.name, Key=key)
        trial = Workspace(parent / "trial").copy_of(self.original)
        trial.environment["GOLDMATRIX_STORE"] = self.bucket.url
        return trial

    def _digests(self, trial):
        return [
            {case: e["tensors"]["digest"] for case, e in trial.entries(f).items()}
            for f in ("reference", "*-strict")
        ]

    def _state(self, trial):
        """Each lock is wholly old or wholly new, and the store has all that they pin."""
        locks = Locks(trial.folder / "golden")
        archive = Archive(locks.folder, open_store(self.bucket.url, self.folder), self.folder)
        found = verify([locks.lock(*name) for name in locks.names()], archive)
        assert (found.lost, found.unchecked) == ({}, {})
        states = {
            "old goldens": self.old,
            "between two locks": [self.new[0], self.old[1]],
            "new goldens": self.new,
        }
        (state,) = (name for name, digests in states.items() if digests == self._digests(trial))
        return state

    def _finish_update(self, trial, done):
        state = self._state(trial)
        assert done.code != 0 or state == "new goldens", done.text
        if state != "new goldens":
            trial(*UPDATE).expect(0)
            assert self._state(trial) == "new goldens"
        return state

    def _kills(self, count, arguments, seconds, earliest, prepare=lambda trial: None, **environment):
        """Yields each trial whose command was killed. One that ended first shortens the later waits."""
        while count:
            prepare(trial := self._trial())
            process = trial.start(*arguments, **environment)
            time.sleep(wait := seconds * self.random.uniform(earliest, 1.05))
            process.kill()
            if (done := trial.finish(process)).code == -signal.SIGKILL:
                count -= 1
                yield trial, done
            else:
                seconds = (seconds + min(seconds, wait)) / 2

    def kill_updates(self, trials):
        # Nothing is written while Python starts.
        kills = self._kills(trials, UPDATE, self.update_seconds, earliest=0.6)
        return Counter(self._finish_update(trial, done) for trial, done in kills)

    def kill_runs(self, trials):
        """Of a faulty stack, into the folder of an earlier run that passed."""
        endings, start = Counter(), time.monotonic()
        self._trial()("run", PLANTED="1.01").expect(1)
        seconds, passed = time.monotonic() - start, (self.folder / "passed.json").read_text()

        def prepare(trial):
            trial.write("out/results.json", passed)

        for trial, _ in self._kills(trials, ["run", "--out", "out"], seconds, 0, prepare, PLANTED="1.01"):
            path = trial.folder / "out/results.json"
            (cell,) = json.loads(path.read_text())["cells"]
            endings[ending := "not begun" if path.read_text() == passed else cell["status"]] += 1
            assert ending != "passed"
            assert ending != "not begun" or not (path.parent / "cells").exists()
            assert self._state(trial) == "old goldens"
        return endings

    def race_updates(self, rounds):
        """One updater for each case."""
        for _ in range(rounds):
            trial = self._trial()
            for racer in [trial.start(*UPDATE, "-k", f"n={n}") for n in range(CASES)]:
                trial.finish(racer).expect(0, "1 replaced")
            assert self._state(trial) == "new goldens"
        return Counter({"new goldens": rounds})

    def _under_stress(self, trial, number, relieve, **environment):
        """In turn: an update, a run with other honest bits, and a run of a faulty stack."""
        name, arguments, planted, right = (
            ("update", UPDATE, "1", 0),
            ("honest run", ["run"], "1.0000001", 0),
            ("faulty run", ["run"], "1.01", 1),
        )[number % 3]
        done = trial(*arguments, PLANTED=planted, **environment)
        done.expect(right if done.code == right else 3)
        relieve()
        assert self._finish_update(trial, done) if name == "update" else self._state(trial) == "old goldens"
        return f"{name}: exit {done.code}"

    def fill_the_disk(self, trials):
        """The project, its runs, the cache and TMPDIR are all on it."""
        endings = Counter()
        with _small_disk(self.folder / "disk") as disk:
            (disk / "edited").symlink_to(self.folder / "edited")
            for number in range(trials):
                trial = self._trial(disk)
                free = int(2 ** self.random.uniform(10, 24.5))
                (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - free))
                endings[self._under_stress(trial, number, (disk / "ballast").unlink, TMPDIR=str(disk))] += 1
        return endings

    def spoil_the_network(self, trials):
        endings = Counter()
        for number in range(trials):
            trial = self._trial()
            with servers.bad_network(os.environ["AWS_ENDPOINT_URL"], self.random) as (proxy, faults):
                endings[self._under_stress(trial, number, lambda: None, AWS_ENDPOINT_URL=proxy)] += 1
            endings.update(f"connections that were {fault}" for fault in faults)
        return endings


@contextlib.contextmanager
def _small_disk(folder):
    if os.geteuid():
        servers.missing("mounting a small disk needs root")
    folder.mkdir()
    servers.call("mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", folder)
    try:
        yield folder
    finally:
        servers.call("umount", "--lazy", folder)
