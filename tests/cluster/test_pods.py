"""What we make of kubectl's answers, for the states that a one-node cluster cannot be brought into."""

import json
import os
import sys

import pytest

from tests.support.cli import gpudoctor, gpudoctor_json

KUBECTL = """#!{python}
import json, sys
state = json.load(open(__file__ + ".json"))
words = [word for word in sys.argv[1:] if not word.startswith(("--namespace", "--context"))]
if words[0] == "get":
    print(json.dumps({{"items": state["pods"] if words[2].endswith(state["selector"]) else []}}))
elif words[0] == "logs" and words[1] in state["logs"]:
    print(state["logs"][words[1]])
else:
    sys.exit("Error from server (BadRequest): container is not available")
"""


@pytest.fixture
def kubectl(tmp_path):
    def install(selector, pods, logs=None):
        program = tmp_path / "kubectl"
        program.write_text(KUBECTL.format(python=sys.executable))
        program.chmod(0o755)
        (tmp_path / "kubectl.json").write_text(
            json.dumps({"selector": selector, "pods": pods, "logs": logs or {}})
        )
        return {"env": {"PATH": f"{tmp_path}:{os.environ['PATH']}"}}

    return install


def pod(name, phase="Failed", end=None, **status):
    containers = [{"name": "proxy"}, {"name": "work", "resources": {"limits": {"nvidia.com/gpu": "8"}}}]
    status["containerStatuses"] = [{"name": "work", "state": {"terminated": end} if end else {}}]
    return {
        "metadata": {"name": name},
        "spec": {"nodeName": f"node-of-{name}", "containers": containers},
        "status": {"phase": phase, **status},
    }


KILLED = {"exitCode": 137, "reason": "Error"}
PREEMPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        ({"end": {**KILLED, "reason": "OOMKilled"}}, "host-oom"),
        (
            {
                "end": KILLED,
                "reason": "Evicted",
                "message": "The node had condition: [PIDPressure].",
            },
            "preempted",
        ),
        ({"end": KILLED, "conditions": PREEMPTED}, "preempted"),
    ],
)
def test_a_death_that_only_the_status_shows(kubectl, status, cause):
    victim = pod("a-0", end={"exitCode": 1, "reason": "Error"})
    logs = {
        "a-0": "[pod/a-0/work] step 7\n[pod/a-0/work] RuntimeError: Connection closed by peer [10.0.0.2]:4242"
    }
    report = gpudoctor_json(
        "explain", "--k8s", "a", **kubectl("jobset-name=a", [victim, pod("a-1", **status)], logs)
    )
    assert (report["verdict"], report["cause"]) == ("failed", cause)
    assert (report["chain"][-1]["host"], report["chain"][-1]["node"]) == ("a-1", "node-of-a-1")
    assert [gap["what"] for gap in report["gaps"]] == ["the log of pod a-1"]


@pytest.mark.parametrize(("other", "finished"), [("Succeeded", True), ("Running", False)])
def test_the_job_has_finished_only_when_all_its_pods_have(kubectl, other, finished):
    done = {"exitCode": 0, "reason": "Completed"}
    pods = [pod("a-0", "Succeeded", done), pod("a-1", other, done if finished else None)]
    report = gpudoctor_json(
        "explain", "--k8s", "a", **kubectl("jobset-name=a", pods, {"a-0": "hello", "a-1": "hello"})
    )
    assert (report["verdict"] == "healthy") == finished


@pytest.mark.parametrize(
    ("name", "selector"),
    [
        ("a", "ray.io/cluster=a"),
        ("lws/a", "leaderworkerset.sigs.k8s.io/name=a"),
        ("jobs.batch/a", "batch.kubernetes.io/job-name=a"),
        ("TrainJob/a", "jobset-name=a"),
        ("a", "metadata.name=a"),
        ("app in (a,b)", "--selector=app in (a,b)"),
    ],
)
def test_a_pod_that_has_not_started_is_a_gap_however_it_is_named(kubectl, name, selector):
    done = gpudoctor("fds", "--k8s", name, "--json", **kubectl(selector, [pod("a-0", "Pending")]))
    assert (done.returncode, "container is not available" in done.stdout) == (3, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--k8s", "b"], "no pod in the current namespace"),
        (["--k8s", "a"], "explain --k8s"),
        (["--k8s", "deployment/a"], "label selector"),
        (["--k8s", "a", "--hosts", "n1"], "leave out"),
        (["--namespace", "ml"], "give --k8s"),
    ],
)
def test_mistakes_get_their_fix(kubectl, options, words):
    done = gpudoctor("why-hang", *options, **kubectl("jobset-name=a", [pod("a-0")]))
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
