"""Cells as jobs of a real Slurm cluster, which has no accounting."""

import json
import os
import shutil
import signal
import sys
import sysconfig
import time

import pytest

from support import slurm
from support.gpus import A100, machine_with
from support.workspace import PRODUCT, Workspace, wait_until

PYTHON = json.dumps(sys.executable)
NEEDS_NO_REFERENCE = """
@case(reference=None, params={"number": range(%d)})
def drawn(t, number):
    with open(os.environ["DIARY"], "a") as diary:
        diary.write(f"{number}\\n")
    assert not (number == 1 and planted() != 1)
    return t.randn(4) * (planted() if number == 0 else 1)
"""
# It waits until the test opens the gate.
GATED = """
@case(reference=None, timeout=%d)
def gated(t):
    open(os.environ["DIARY"] + ".waiting", "w").close()
    while not os.path.exists(os.environ["DIARY"] + ".open"):
        time.sleep(0.02)
    return t.randn(4)
"""


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster() as running:
        yield running


class Project(Workspace):
    def __init__(self, folder, cluster):
        super().__init__(folder)
        self.diary = folder.parent / "diary"
        self.waiting, self.gate = (self.diary.with_suffix(suffix) for suffix in (".waiting", ".open"))
        self.environment |= cluster.environment | {"DIARY": str(self.diary)}
        self.runner()

    def runner(self, keys="", cell="cpu: generic"):
        runners = f"runners: {{hpc: {{via: slurm, python: {PYTHON}, {keys}}}}}"
        self.write("matrix.yaml", f"suites: mine\nmatrix: {{{cell}, torch: 2.13.0}}\n{runners}")

    def start_and_wait(self, *arguments, **environment):
        self.waiting.unlink(missing_ok=True)
        process = self.start(*arguments, **environment)
        wait_until(lambda: self.waiting.exists() or process.poll() is not None)
        return process


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, cluster):
    project = Project(tmp_path_factory.mktemp("recorded") / "project", cluster)
    project.suite(NEEDS_NO_REFERENCE % 8, GATED % 100)
    project.gate.touch()
    project("update-golden").expect(0, "9 added")
    assert not cluster.jobs("all")  # with no selector, nothing is submitted
    return project


@pytest.fixture
def project(tmp_path, cluster, recorded):
    yield Project(tmp_path / "it's 100% $(text)" / "project", cluster).copy_of(recorded)
    cluster.clear()


def test_four_cells_run_as_jobs_on_what_was_staged_for_them(project, cluster, site, bucket):
    packages = sysconfig.get_path("purelib")
    project.write(
        "matrix.yaml",
        f"""
        store: {bucket.url}
        suites: mine
        matrix:
          - {{cpu: [generic, avx2], torch: 2.13.0}}
          - {{cpu: generic, torch: 2.13.0, threads: 1}}
          - {{cpu: generic, torch: 2.13.0, image: "{site.base}"}}
        runners:
          boxed: {{via: slurm, build: image, runtime: {site.needs("apptainer")}, partition: gpu}}
          hpc:
            {{via: slurm, python: {PYTHON},
             time: 5, account: lab, arguments: --comment 'a b', setup: echo set up}}
        worker: {{mounts: "{packages}", env: {{PYTHONPATH: "{packages}"}}}}
        """,
    )
    shutil.rmtree(project.folder / "golden")
    project.suite(PRODUCT)
    project.environment |= site.environment | {"DOCKER_HOST": "unix:///nowhere"}
    done = project("update-golden", "--cpu", "generic,avx2").expect(
        0, f"pulling {site.base}", "is RUNNING on n"
    )
    assert len(project.locks()) == 3
    assert [cell["runtime"].split()[0] for cell in done.results["cells"]] == [*["python"] * 3, "apptainer"]
    jobs = [job for cell in done.results["cells"] for job in cell["jobs"]]
    assert len({job["id"] for job in jobs}) == 4
    logs = [(done.folder / job["log"]).read_text() for job in jobs]
    assert "set up" in logs[0]
    assert "pulling" not in logs[3]
    for setting in ("TimeLimit=00:05:00", "Account=lab", "Comment=a b", "CPUs/Task=2", "Requeue=0"):
        assert setting in cluster.describe(jobs[0]["id"])

    # The job has no key to the store, so it can judge other bits only by the packs that were staged.
    probe = project.folder / "environment"
    project.write(
        "matrix.yaml",
        (project.folder / "matrix.yaml").read_text().replace("echo set up", "env > environment"),
    )
    done = project("run", "--cpu", "avx2", PLANTED="1.01").expect(1, "FAILED mine::product", "golden -")
    assert done.cases["product"]["evidence"] == ["golden", "reference"]
    assert done.results["downloaded_bytes"] > 0
    assert "PLANTED" in probe.read_text()
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in probe.read_text()
    project("explain", done.folder, "product", PLANTED="1.01").expect(0, "1.01 times")


def test_each_named_runner_gets_a_job_with_only_the_secrets_that_are_passed(project):
    runner = f"{{via: slurm, python: {PYTHON}}}"
    project.write(
        "matrix.yaml",
        f"suites: mine\nmatrix: {{cpu: generic, torch: 2.13.0}}\nrunners: {{a: {runner}, b c: {runner}}}\n"
        "worker: {pass_env: A_TOKEN}",
    )
    project.suite("@case\ndef tells(t):\n    raise OSError([os.getenv(f'{x}_TOKEN') for x in 'ABC'])")
    secrets = {f"{x}_TOKEN": f"hunter{x}" for x in "ABC"}
    done = project("run", "--runner", "a,b c", "--pass-env", "B_TOKEN", **secrets)
    done.expect(1, "OSError: ['***', '***', None]", "possible secrets: ", "C_TOKEN")
    assert [(cell["id"], cell["runner"], cell["status"]) for cell in done.results["cells"]] == [
        (f"generic-torch2.13.0+{name}", name, "failed") for name in ("a", "b c")
    ]
    assert not [path for path in done.folder.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_gpu_cell_gets_its_gres_and_is_exit_3_when_the_gpu_is_fake(project, cluster):
    project.runner("partition: gpu, retries: 2", "gpu: a100")
    project("run").expect(3, "Its Slurm runner 'hpc' takes it with --runner hpc")
    project("doctor").expect(0, "Can submit 1 cell to hpc")
    # Its nvidia-smi names an A100, but behind Slurm's GRES there is only /dev/null.
    done = project("run", "--gpu", "a100", **machine_with(A100, A100))
    done.expect(3, "this cell needs a GPU, but its torch can use none")
    (job,) = done.cell["jobs"]
    assert "TresPerNode=gres:gpu:a100:1" in cluster.describe(job["id"]).replace("gres/", "gres:")
    assert (done.cell["status"], done.cell["gpus"], job["node"]) == ("unrun", ["GPU-0000aaaa"], "n1")

    project.runner("gres: h100", "gpu: a100")
    project("run", "--gpu", "a100").expect(3, "sbatch failed: ", "not available")
    project.runner("time: '2:00:00'")
    project("run", "--all").expect(3, "would never start (PartitionTimeLimit), so it was cancelled")
    project.runner("setup: [echo no such module, 'false']")
    project("run", "--all").expect(3, "ended with exit code 1", "| no such module")
    assert not cluster.jobs()


def test_a_cancelled_job_is_exit_3_and_resumes_with_only_what_is_missing(project, cluster):
    project.runner("retries: 2")
    process = project.start_and_wait("run", "--cpu", "generic")
    cluster("scancel", *cluster.jobs())
    done = project.finish(process).expect(3, "was cancelled", "runs what is missing", "INCOMPLETE")
    assert (done.cell["status"], [case["id"] for case in done.cell["unjudged"]]) == (
        "unrun",
        ["mine::gated[float32]"],
    )

    project("run", "--resume", "--cpu", "avx2").expect(2, "--cpu avx2 doesn't go with --resume")
    project("update-golden", "--resume").expect(2, "'goldmatrix run --resume'")
    suite = project.folder / "suites/mine.py"
    suite.write_text((text := suite.read_text()) + "# edited")
    project("run", "--resume").expect(2, "suites/mine.py has changed")
    suite.write_text(text)
    project.runner("time: 10, shards: 2")
    project.gate.touch()
    done = project("run", "--cpu", "generic", "--resume").expect(0, "9 identical")
    assert [job["state"] for job in done.cell["jobs"]] == ["CANCELLED", "COMPLETED"]
    assert project.diary.read_text().split() == list("01234567")
    assert "submitted" not in project("run", "--resume", done.folder).expect(0, "9 identical").text


@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGHUP])
def test_jobs_outlive_a_lost_login_and_resume_attaches_to_them(project, cluster, loss):
    process = project.start_and_wait("update-golden", "--cpu", "generic", "--golden", "new")
    process.send_signal(loss)
    assert project.finish(process).cell["status"] == "unrun"
    (job,) = cluster.jobs("running")
    if loss == signal.SIGKILL:  # as if it died while sbatch answered
        next(project.folder.glob("runs/latest/jobs/*/*/job.json")).write_text("")
        project("run", "--all", "--out", "runs/latest").expect(2, f"job {job} is RUNNING", "Add --resume")
    process = project.start("update-golden", "--resume")
    wait_until(lambda: f"job {job} is RUNNING" in process.stdout.readline() or process.poll() is not None)
    project.gate.touch()
    done = project.finish(process).expect(0, "9 added")
    assert [found["id"] for found in done.cell["jobs"]] == [job]
    project("golden", "verify", "--golden", "new").expect(0)


def test_a_closed_pipe_stops_nothing(project):
    process = project.start_and_wait("run", "--all")
    process.stdout.close()
    project.gate.touch()
    assert process.wait(120) == 0


def test_ctrl_c_cancels_running_and_waiting_jobs(project, cluster):
    project.runner("partition: gpu, arguments: --exclusive", "cpu: generic, threads: [2, 1]")
    process = project.start_and_wait(
        "run", "--all", "-k", "gated", SQUEUE_STATES="failed", SCANCEL_PARTITION="x"
    )
    assert len(cluster.jobs("pending")) == 1
    process.send_signal(signal.SIGINT)
    project.finish(process).expect(130, "is PENDING (Resources)", "Cancelled 2 jobs", "2 cells not run")
    assert not cluster.jobs("pending,running")


def test_a_preempted_job_is_retried_but_its_numerical_failure_stands(project, cluster):
    project.runner("partition: gpu, retries: 1")
    process = project.start_and_wait("run", "--all", PLANTED="2")
    for _ in range(2):
        wait_until(project.waiting.exists)
        project.waiting.unlink()
        cluster(
            "sbatch", "--wait", "-p", "urgent", "-w", "n1", "--exclusive", "-o", "/dev/null", "--wrap", "true"
        )
    done = project.finish(process).expect(1, "was preempted", "FAILED mine::drawn[float32,number=0]")
    assert [job["state"] for job in done.cell["jobs"]] == ["PREEMPTED"] * 2
    project.gate.touch()
    assert project("run", "--resume").expect(1, "7 identical, 1 failed, 1 error").cell["complete"]
    assert project.diary.read_text().split() == list("01234567")


def test_a_time_out_and_a_lost_node_are_exit_3(project, cluster):
    project.runner("time: 5, arguments: --exclusive", "cpu: generic, threads: [2, 1]")
    process = project.start_and_wait("run", "--all", "-k", "gated")
    late, lost = wait_until(lambda: len(jobs := cluster.jobs("running")) == 2 and jobs)
    node = cluster("squeue", "--noheader", "--format=%N", f"--jobs={lost}").strip()
    cluster("scontrol", "update", f"JobId={late}", "EndTime=now+1")
    cluster("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
    done = project.finish(process)
    cluster("scontrol", "update", f"NodeName={node}", "State=IDLE")
    done.expect(3, f"job {late} reached its time limit. Raise", f"job {lost} lost its node", "INCOMPLETE")


def test_a_suspended_job_does_not_use_up_a_cases_time(project, cluster):
    project.suite(GATED % 4)
    process = project.start_and_wait("run", "--all", "-k", "gated")
    (job,) = cluster.jobs()
    cluster("scontrol", "suspend", job)
    time.sleep(7)  # Slurm takes two seconds to stop it
    cluster("scontrol", "resume", job)
    time.sleep(0.5)
    project.gate.touch()
    project.finish(process).expect(0, "is SUSPENDED", "1 identical")


def test_shards_cover_every_case_once_and_wait_for_room_in_the_queue(project, tmp_path):
    # Slurm enforces such a limit only with accounting.
    limited = project.write(
        "bin/sbatch",
        f"""\
        #!/bin/sh
        [ "$(squeue -h | wc -l)" -lt 2 ] || {{ echo QOSMaxSubmitJobPerUserLimit >&2; exit 1; }}
        echo Welcome to the cluster
        exec {shutil.which("sbatch")} "$@"
        """,
    )
    limited.chmod(0o755)
    project.gate.touch()
    done = project("run", "--all", "--shards", "3", PATH=f"{limited.parent}:{os.environ['PATH']}")
    done.expect(0, "the rest follow", "9 identical")
    assert (len(done.cell["jobs"]), sorted(project.diary.read_text().split())) == (3, list("01234567"))
    project("compare", done.folder, done.folder).expect(0)
    project("run", "--all", "-k", "nothing").expect(2, "-k 'nothing' is part of no case's id")


@pytest.mark.slow
def test_each_node_names_the_node_whose_bits_stay_odd_and_no_other(project, cluster):
    project.suite(
        """
        def nudged(t, is_odd):
            return t.randn(64) * (1 + 1.2e-7 * is_odd)

        @case(reference=None)
        def always_on_n2(t):
            return nudged(t, os.environ.get("SLURMD_NODENAME") == "n2")

        @case(reference=None)
        def once_on_n2(t):
            is_first = os.environ.get("SLURMD_NODENAME") == "n2" and not os.path.exists(os.environ["DIARY"])
            if is_first:
                open(os.environ["DIARY"], "w").close()
            return nudged(t, is_first)
        """
    )
    project("update-golden", "--reason", "another suite").expect(0, "2 added")
    done = project("run", "--all", "--each-node")
    done.expect(
        1,
        "The node n2 gives other bits than n1, n3",
        "no node is to blame",
        "n4 (1): Slurm says that it is down",
    )
    assert {cell["node"]: (cell["status"], len(cell["jobs"])) for cell in done.results["cells"]} == {
        "n1": ("passed", 2),
        "n2": ("failed", 2),
        "n3": ("passed", 1),
    }
    (odd,) = done.results["odd_nodes"]
    assert (odd["node"], odd["cases"]) == ("n2", ["mine::always_on_n2[float32]"])
    assert "submitted" not in project("run", "--resume").expect(1, "The node n2").text
    project("update-golden", "--from", done.folder, "-k", "always").expect(1, "REFUSED mine::always_on_n2")


def test_a_history_gets_one_run_with_each_job_s_node_and_bisect_submits_its_builds(project, cluster):
    matrix = (project.folder / "matrix.yaml").read_text()
    installs = f"installs: {{old: {{python: {PYTHON}}}, new: {{python: /nowhere/python}}}}"
    project.write("matrix.yaml", f"history: kept\n{installs}\n{matrix}")
    project.gate.touch()
    done = project("run", "--runner", "hpc", PLANTED="2").expect(1, "NEW mine::drawn")
    found = project("history", "--json").expect(0).json
    assert found["runs"] == 1
    assert {failure["first_bad"]["node"] for failure in found["failing"]} == {done.cell["jobs"][0]["node"]}

    project("bisect", "--install", "old,new", "--runner", "hpc").expect(
        3, "Skipped install new: ", "/nowhere"
    )
    (run,) = project.folder.glob("runs/bisect-*/1-*/1/results.json")
    (cell,) = json.loads(run.read_text())["cells"]
    assert (cell["id"], cell["status"], len(cell["jobs"])) == ("generic-old", "passed", 1)
