"""``goldmatrix update-golden``, as a user calls it."""

import itertools
import shutil

import pytest

from support.workspace import PRODUCT, Workspace

OTHER = "@case\ndef other(t):\n    return t.randn(9).exp()\n"
ID = "mine::product[float32]"
# Ends the command, as a kill would, just before its n-th replacement of a file in golden/.
KILLED = """
import os, sys
from goldmatrix.cli import main
left = int(os.environ["KILL_AT"])
def hook(event, arguments):
    global left
    if event == "os.rename" and "golden" in str(arguments[1]).split("/"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), 9)
sys.addaudithook(hook)
main()
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("original") / "project")
    workspace.suite(PRODUCT, OTHER)
    workspace("update-golden", "--reason", "first", GITLAB_USER_LOGIN="ci").expect(
        0, f"ADDED {ID}", "2 added"
    )
    return workspace


@pytest.fixture
def recorded(workspace, original):
    return workspace.copy_of(original)


def test_a_lock_says_who_when_why_and_on_what_stack(recorded):
    stamp = recorded.entries()[ID]["recorded"]
    assert (stamp["by"], stamp["why"], stamp["stack"]["threads"]) == ("ci", "first", "2")
    assert stamp["stack"]["torch"].startswith("2.13.0")
    assert stamp["at"].endswith("Z")


def test_recording_again_changes_nothing(recorded):
    before = recorded.locks()
    recorded("update-golden", "--reason", "again").expect(0, "2 unchanged", "No lock changed")
    assert recorded.locks() == before


def test_other_honest_bits_are_flagged_then_accepted_beside_the_golden(recorded):
    golden = recorded.entries()[ID]["tensors"]
    done = recorded("run", PLANTED="1.0000002").expect(0, "though the hardware and software are the same")
    assert done.verdicts == {"product": "close", "other": "identical"}
    recorded("update-golden", "--from", "runs/latest").expect(0, "1 accepted, 1 unchanged")
    assert recorded.entries()[ID]["tensors"] == golden
    shutil.rmtree(recorded.folder / "golden" / "packs")
    assert set(recorded("run", PLANTED="1.0000002").expect(0).verdicts.values()) == {"identical"}


def test_a_wrong_output_is_refused_and_the_others_are_recorded(workspace):
    formula = "reference=lambda t: {'y': t.randn(16, 64).numpy() @ t.randn(64, 8).numpy()}"
    workspace.suite(PRODUCT.replace("@case", f"@case({formula})"), OTHER)
    workspace("update-golden", "--reason", "please", PLANTED="1.001").expect(
        1, f"REFUSED {ID}", "fails its reference"
    )
    assert list(workspace.entries()) == ["mine::other[float32]"]


def test_an_edit_is_stale_until_it_is_recorded_with_a_reason(recorded):
    before, untouched = recorded.locks(), recorded.entries()["mine::other[float32]"]
    recorded.suite(PRODUCT.replace("* planted()", "+ planted()"), OTHER.replace("9", "10"))
    done = recorded("run").expect(
        1, "it was edited", "its inputs have changed", "Next: goldmatrix update-golden"
    )
    assert done.verdicts == {"product": "stale", "other": "stale"}

    update = ["update-golden", "--from", "runs/latest", "-k", "product"]
    recorded(*update).expect(1, "needs --reason")
    recorded(*update, "--reason", "plus", "--dry-run").expect(0, f"REPLACED {ID}", "nothing was written")
    assert recorded.locks() == before
    assert len(list(recorded.folder.glob("golden/packs/*"))) == 2
    recorded(*update, "--reason", "plus").expect(0, "1 replaced")
    assert recorded.entries()["mine::other[float32]"] == untouched
    assert recorded("run", "-k", "product", PLANTED="1.000001").expect(0).verdicts == {"product": "close"}


def test_a_change_in_imported_code_fails_until_a_new_reference(recorded):
    recorded.environment["PLANTED"] = "2"
    recorded("update-golden", "--reason", "doubled").expect(1, "fails its reference", "add --new-reference")
    recorded("update-golden", "--reason", "doubled", "--new-reference").expect(0, "1 replaced, 1 unchanged")
    assert recorded("run", PLANTED="2.0000003").expect(0).verdicts["product"] == "close"


def test_an_edit_that_changes_no_output_needs_no_reason_and_hides_no_later_fault(recorded):
    recorded.suite(PRODUCT.replace("planted()", "(planted())"), OTHER)
    recorded("update-golden").expect(0, "2 unchanged")
    assert recorded("run", PLANTED="1.001").expect(1).verdicts["product"] == "failed"


def test_a_case_without_a_reference_is_judged_by_its_golden(workspace):
    workspace.suite(PRODUCT.replace("@case", "@case(reference=None)"))
    workspace("update-golden").expect(0, "1 added")
    done = workspace("run", PLANTED="1.001").expect(1, "No reference, so only the golden", "fixed rule")
    assert done.cases["product"]["evidence"] == ["golden"]


def test_an_update_killed_at_any_step_loses_nothing(recorded, tmp_path):
    recorded.suite(PRODUCT.replace("* planted()", "+ planted()"), OTHER)
    recorded("run").expect(1)
    update = ["update-golden", "--from", "runs/latest", "--reason", "plus"]
    for step in itertools.count():
        trial = Workspace(tmp_path / str(step) / "project").copy_of(recorded)
        plain, trial.command = trial.command, [trial.command[0], "-c", KILLED]
        if trial(*update, KILL_AT=str(step)).code == 0:
            break
        for entry in (*trial.entries().values(), *trial.entries("reference").values()):
            assert (trial.folder / "golden" / "packs" / f"{entry['tensors']['pack']}.safetensors").exists()
        assert trial.entries() == recorded.entries()
        trial.command = plain
        trial(*update).expect(0, "1 replaced, 1 unchanged")
    assert step == 4  # two packs, then two locks


def test_outputs_that_changed_since_their_run_are_not_recorded(workspace, original):
    run = shutil.copytree(original.folder / "runs" / "latest", workspace.folder / "run")
    for path in run.glob("tensors/*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    workspace("update-golden", "--from", run).expect(3, "has changed since the run")
    assert workspace.locks() == {}


def test_a_known_wrong_output_never_replaces_a_good_golden(workspace):
    workspace.suite(PRODUCT.replace("@case", "@case(reference=None)"))
    workspace("update-golden").expect(0)
    before = workspace.locks()
    workspace.write(
        "golden/known-issues.yaml", "issues: [{case: mine::product, kind: values, reason: a bug}]"
    )
    workspace("update-golden", "--reason", "something else", PLANTED="2").expect(0, "1 known")
    assert workspace.locks() == before


def test_a_known_issue_can_be_edited(recorded):
    recorded.write("golden/known-issues.yaml", "issues: [{case: mine::other, kind: values, reason: a bug}]")
    recorded.suite(PRODUCT, OTHER.replace("9).exp()", "10) * (t.dtype == torch.float64)"))
    recorded("update-golden", "--reason", "edited").expect(0, "1 unchanged, 1 known")
    assert recorded("run").expect(0).verdicts == {"product": "identical", "other": "known"}


def test_a_formula_that_is_added_judges_recorded_bits_too(recorded):
    recorded.suite(PRODUCT, OTHER.replace("@case", "@case(reference=lambda t: t.randn(9).tanh())"))
    done = recorded("run").expect(1, "the reference has changed since")
    assert done.verdicts == {"product": "identical", "other": "failed"}


def test_a_reference_that_another_target_replaced_judges_recorded_bits_too(recorded):
    (own,) = recorded.folder.glob("golden/*-strict")
    shutil.move(own, recorded.folder / "aside")
    recorded("update-golden", "--new-reference", "--reason", "doubled", PLANTED="2").expect(0)
    shutil.copytree(recorded.folder / "aside", own, dirs_exist_ok=True)
    assert recorded("run").expect(1).verdicts == {"product": "failed", "other": "identical"}
