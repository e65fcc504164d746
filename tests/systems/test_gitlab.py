"""The repository's own .gitlab-ci.yml, and the child pipeline that it makes, in gitlab-ci-local."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from goldmatrix.core.options import SELECTORS
from support.git import commit_all, git
from support.servers import cached, call, program, webhook
from support.workspace import PRODUCT, REPOSITORY, Workspace

PYTHON = json.dumps(sys.executable)
SITE = """
images: {registry: registry.example.org/goldmatrix}
matrix:
  - {gpu: [a100, h100], torch: 2.13.0, cuda: 12.6, precision: [default, strict]}
  - {gpu: a100, torch: 1.7.1, build: source, cuda: 11.1.1, cudnn: 8.0.4.30, nccl: 2.8.3}
  - {cpu: [avx2, generic], torch: 2.13.0}
runners:
  cluster:
    via: gitlab
    gpu: [a100, h100]
    runtime: apptainer
    tags: [jacamar, "yes"]
    scheduler_parameters: --gres=gpu:{gpu}:1 --time=30
    id_token: SITE_ID_TOKEN
    timeout: 12h
    shards: 3
    retries: 1
    setup: ["module load goldmatrix # it's: here"]
  desk: {via: gitlab, cpu: avx2, runtime: podman, tags: x86}
"""


def check_schema(path):
    call(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.gitlab-ci", path)


def pipeline(workspace, *arguments):
    """Its jobs, each with what it extends."""
    text = workspace("pipeline", *arguments).expect(0).text
    whole = yaml.safe_load(workspace.write("child.yml", text[text.index("# Written by") :]).read_text())
    jobs = {}
    for name, job in whole.items():
        if name not in ("stages", "workflow") and not name.startswith("."):
            base = whole[job["extends"]] if "extends" in job else {}
            jobs[name] = base | job | {"variables": base.get("variables", {}) | job.get("variables", {})}
    # The schema checks neither of these.
    assert all(job["stage"] in whole["stages"] for job in jobs.values())
    assert all(need in jobs for job in jobs.values() for need in job.get("needs", []))
    return jobs


def test_each_image_is_built_once_and_each_cell_goes_to_its_runner(workspace):
    workspace.write("matrix.yaml", SITE)
    jobs = pipeline(workspace)
    check_schema(workspace.folder / "child.yml")
    for document in (REPOSITORY / ".gitlab-ci.yml").read_text().split("\n---\n"):
        check_schema(workspace.write("parent.yml", document))
    stages = [job["stage"] for job in jobs.values()]
    assert (stages.count("images"), stages.count("cells")) == (3, 6)
    strict, source = (
        next(j for n, j in jobs.items() if n.endswith(end) and n[0] != "i") for end in ("strict", "2.8.3")
    )
    assert strict["needs"] == jobs["h100-torch2.13.0-cuda12.6"]["needs"] != source["needs"]
    assert (strict["tags"], strict["parallel"], strict["timeout"]) == (["jacamar", "yes"], 3, "12h")
    assert strict["variables"]["SCHEDULER_PARAMETERS"] == "--gres=gpu:a100:1 --time=30"
    assert list(strict["id_tokens"]) == ["SITE_ID_TOKEN"]
    assert strict["before_script"] == ["module load goldmatrix # it's: here"]
    assert "script_failure" not in strict["retry"]["when"]
    assert ["images pull" in line for job in (strict, source) for line in job["script"]] == [
        False,
        True,
        False,
    ]
    assert jobs[strict["needs"][0]]["tags"] == ["x86"]
    assert [name for name, job in jobs.items() if "environment" in job] == ["update-golden"]

    text = "a b; $(echo c) 'd'"
    (line,) = pipeline(workspace, "--runner", "DESK", "-k", text)["avx2-torch2.13.0"]["script"]
    assert text in shlex.split(line)
    workspace("pipeline").expect(0, "Not selected, since no GitLab runner matches: generic-torch2.13.0")
    workspace("pipeline", "--torch", "2.13").expect(3, "with 'via: gitlab' matches generic-torch2.13.0")
    workspace("pipeline", "--suite", "smoek").expect(2, "Did you mean 'smoke'?")


def test_jacamar_gets_each_cell_s_partition_and_an_install_needs_no_image(workspace):
    workspace.write(
        "matrix.yaml",
        """
        images: {registry: registry.example.org/goldmatrix}
        installs: {site: {module: PyTorch}}
        matrix:
          - {gpu: mi250x, install: site, partition: [small, large]}
          - {gpu: mi250x, torch: 2.13.0, partition: [small, large]}
        runners:
          cluster: {via: gitlab, runtime: apptainer, scheduler_parameters: "-p {partition} -C {gpu}"}
        """,
    )
    jobs = pipeline(workspace, "--reason", "costs $5")
    check_schema(workspace.folder / "child.yml")
    cells = {n: (j["variables"]["SCHEDULER_PARAMETERS"], j["needs"]) for n, j in jobs.items() if "needs" in j}
    image = ["image for mi250x-torch2.13.0-rocm7.2-on-small"]
    assert cells == {
        "mi250x-site-on-small": ("-p small -C mi250x", []),
        "mi250x-site-on-large": ("-p large -C mi250x", []),
        "mi250x-torch2.13.0-rocm7.2-on-small": ("-p small -C mi250x", image),
        "mi250x-torch2.13.0-rocm7.2-on-large": ("-p large -C mi250x", image),
    }
    assert jobs["update-golden"]["variables"] == {"REASON": {"value": "costs $5", "expand": False}}


def test_only_the_report_job_of_a_schedule_or_the_default_branch_writes_the_history(workspace):
    workspace.write("matrix.yaml", f"history: s3://runs/nightly\ngitlab: {{expire_in: 30 Days}}{SITE}")
    workspace.environment |= {"CI_DEFAULT_BRANCH": "main", "CI_COMMIT_REF_NAME": "main"}
    jobs = pipeline(workspace, "--cpu", "avx2")
    check_schema(workspace.folder / "child.yml")
    assert {job["artifacts"]["expire_in"] for job in jobs.values() if "artifacts" in job} == {"30 days"}
    assert [name for name, job in jobs.items() if "--add-to-history" in str(job["script"])] == ["report"]
    assert "--no-history" in jobs["avx2-torch2.13.0"]["script"][0]
    assert jobs["report"]["environment"]["name"] == "run-history"
    workspace.environment["CI_COMMIT_REF_NAME"] = "a-trial"
    assert "history" not in str(pipeline(workspace, "--cpu", "avx2")["report"])

    workspace.write("matrix.yaml", f"history: nightly{SITE}")
    workspace("pipeline").expect(2, "matrix.yaml:1: GitLab would delete the folder nightly")
    workspace.write("matrix.yaml", f"gitlab: {{expire_in: 30}}{SITE}")
    workspace("pipeline").expect(2, "matrix.yaml:1: ", "'30' is not a time with its unit")


def test_every_selector_is_an_input_of_the_schedule():
    header, body = yaml.safe_load_all((REPOSITORY / ".gitlab-ci.yml").read_text())
    inputs = header["spec"]["inputs"]
    assert set(inputs) == {*SELECTORS, "runner", "suite", "reason"}
    assert len(inputs) <= 20  # GitLab's limit
    for name in inputs:
        assert f"$[[ inputs.{name} ]]" in str(body["plan"]["variables"][f"MATRIX_{name.upper()}"])
        assert re.search(rf" {name.upper()}\b", body["plan"]["script"][0])


def test_a_thousand_cells_are_within_gitlabs_limits(workspace):
    def matrix(patches):
        versions = ", ".join(f"2.30.{patch}" for patch in range(patches))
        block = (
            f"gpu: [a100, h100], torch: 2.13.0, cuda: 12.6, cudnn: [9.10.2.21, 9.11.0.98], nccl: [{versions}]"
        )
        workspace.write(
            "matrix.yaml",
            f"{SITE.partition('matrix:')[0]}matrix: {{{block}}}\nrunners:{SITE.partition('runners:')[2]}",
        )

    matrix(250)
    jobs = pipeline(workspace)
    assert len(jobs) == 1000 + 500 + 2
    assert (workspace.folder / "child.yml").stat().st_size < 500_000
    assert max(map(len, jobs)) < 255
    assert max(len(job.get("needs", [])) for job in jobs.values()) == 1
    matrix(1000)
    workspace("pipeline").expect(2, "past GitLab's limit", "Select a part")


class Scheduled(Workspace):
    def run(self, *arguments, **variables):
        """Returns the output. Its exit code says nothing about a child pipeline."""

        def install(folder):
            call(program("npm", "Node.js"), "install", "--prefix", folder, "gitlab-ci-local@4.73.0")

        program("rsync", "Debian's package")
        tool = cached("gitlab-ci-local-4.73.0", install) / "node_modules/.bin/gitlab-ci-local"
        commit_all(self.folder)
        shutil.rmtree(self.folder / ".gitlab-ci-local", ignore_errors=True)
        options = ["--force-shell-executor", "--shell-isolation", "--no-artifacts-to-source", "--no-color"]
        for name, value in {"CI_PIPELINE_SOURCE": "schedule", **variables}.items():
            options += ["--variable", f"{name}={value}"]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.run(
            [tool, *options, *arguments],
            cwd=self.folder,
            env=os.environ | self.environment | {"PATH": path, "HOME": str(self.folder.parent)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ).stdout

    def artifact(self, job, name):
        return self.folder / ".gitlab-ci-local" / "artifacts" / job / name

    def statuses(self):
        results = json.loads(self.artifact("report", "runs/merged/results.json").read_text())
        return {cell["id"].partition("-")[0]: cell["status"] for cell in results["cells"]}


@pytest.fixture
def scheduled(tmp_path, bucket):
    project = Scheduled(tmp_path / "project")
    project.write(
        "matrix.yaml",
        f"""
        store: {bucket.url}
        history: s3://{bucket.name}/history
        suites: mine
        matrix: {{cpu: [avx2, generic, native], torch: 2.13.0}}
        runners:
          sharded: {{via: gitlab, cpu: avx2, python: {PYTHON}, shards: 2}}
          plain: {{via: gitlab, python: {PYTHON}, tags: x86}}
        """,
    )
    project.suite("import library", PRODUCT.replace("planted()", "library.GAIN"))
    project.write("suites/library.py", "GAIN = 1.0")
    project.write(".gitignore", "runs\n.gitlab-ci-local\n")
    shutil.copy(REPOSITORY / ".gitlab-ci.yml", project.folder)
    project.write(".gitlab/setup.yml", "default: {before_script: [echo installed]}")
    project("update-golden", "--runner", "plain", "--cpu", "avx2,generic").expect(0, "1 added")
    commit_all(project.folder)
    git(project.folder, "remote", "add", "origin", "http://127.0.0.1:1/team/project.git")
    return project


def test_a_schedule_passes_then_fails_on_a_fault_and_on_a_missing_cell(scheduled, bucket):
    scheduled.write("README", "a first night")
    output = scheduled.run("--input", "cpu=avx2,generic")
    assert "PASS  [matrix] -> report" in output, output
    assert scheduled.statuses() == {"avx2": "passed", "generic": "passed"}
    assert "PASSED: 2 cells passed" in scheduled.artifact("report", "runs/merged/report.md").read_text()
    assert (
        ElementTree.parse(scheduled.artifact("report", "runs/merged/junit.xml")).getroot().get("tests") == "2"
    )
    assert not list(scheduled.artifact("", "").rglob("*.safetensors"))

    scheduled.write("suites/library.py", "GAIN = 1.001")
    with webhook() as (url, posts):
        scheduled.environment["GOLDMATRIX_WEBHOOK"] = url
        output = scheduled.run(MATRIX_CPU="generic")
        del scheduled.environment["GOLDMATRIX_WEBHOOK"]
    assert len(posts) == 1, output
    assert "NEW mine::product[float32]  in generic-torch2.13.0" in posts[0][1]["text"]
    assert re.search(r"last good: .*, https?://\S+/jobs/", posts[0][1]["text"])
    assert "FAIL  report" in output, output
    assert scheduled.statuses() == {"generic": "failed"}

    scheduled.write("suites/library.py", "GAIN = 1.0")
    scheduled.write(".gitlab/setup.yml", """default: {before_script: ['test "$CELL" != avx2-torch2.13.0']}""")
    output = scheduled.run(MATRIX_CPU="avx2,generic")
    assert "FAIL  report" in output, output
    assert "it was planned, but its job left no result" in output
    assert scheduled.statuses() == {"avx2": "unrun", "generic": "passed"}
    assert "1 new, 1 fixed (3 runs" in scheduled.artifact("report", "runs/merged/report.md").read_text()


def test_a_new_case_fails_the_schedule_and_the_manual_job_records_it(scheduled, bucket):
    before = bucket.keys()
    scheduled.suite(
        "import library", PRODUCT.replace("planted()", "library.GAIN"), PRODUCT.replace("product", "more")
    )
    reason = "it's $(new); really"
    output = scheduled.run(
        "--manual", "update-golden", "--input", "cpu=generic", "--input", f"reason={reason}"
    )
    assert "FAIL  report" in output, output
    assert "NEW mine::more" in output
    assert "PASS  [matrix] -> update-golden" in output, output
    assert sum(key.startswith("goldens/") for key in set(bucket.keys()) - set(before)) == 2
    git(scheduled.folder, "apply", scheduled.artifact("update-golden", "goldens.patch"))
    assert reason in scheduled.artifact("update-golden", "goldens.patch").read_text()
    scheduled("run", "--cpu", "generic", "--runner", "plain", "--require-golden").expect(0, "2 identical")


def test_a_merge_request_is_linted_and_tested_and_runs_no_matrix(tmp_path):
    project = Scheduled(tmp_path / "project")
    shutil.copy(REPOSITORY / ".gitlab-ci.yml", project.folder)
    shutil.copytree(REPOSITORY / ".gitlab", project.folder / ".gitlab")
    git(project.folder, "init")
    git(project.folder, "remote", "add", "origin", "http://127.0.0.1:1/team/project.git")
    output = project.run("--list-csv", CI_PIPELINE_SOURCE="merge_request_event")
    assert [line.split(";")[0] for line in output.splitlines() if line.count(";") > 3][1:] == [
        "lint",
        "tests",
    ]
