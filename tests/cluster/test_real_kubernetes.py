"""`--k8s` on a real API server and kubelet. The pods are not root, and their image has no gpudoctor."""

import json

import pytest

from tests.support.bundle import built_bundle
from tests.support.cli import GPUDOCTOR, wait_until
from tests.support.kubernetes import IMAGE, NAMESPACE, NODE, Kubernetes, require_kubernetes

pytestmark = pytest.mark.cluster

TRAIN = """
import os, torch, torch.distributed as dist
def read_labels():
    os.mkfifo("/tmp/labels"); print("stuck", flush=True); open("/tmp/labels")
dist.init_process_group("gloo")
for step in range(9):
    if (dist.get_rank(), step) == (1, 3): read_labels()
    dist.all_reduce(torch.ones(1))
"""
# As under a PyTorchJob, the shell, the agent and a bystander all carry the pod's RANK.
LAUNCH = """
echo "$TRAIN" >/tmp/train.py
python -c 'import time; time.sleep(9999)' &
python -m torch.distributed.run --nnodes 2 --node-rank $RANK --master-addr $MASTER_ADDR /tmp/train.py
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("kubernetes"), require_kubernetes())
    try:
        kubernetes.start()
        yield kubernetes
    finally:
        kubernetes.stop()


def spec(script, restart="Never", **variables):
    def container(name, command):
        environment = [{"name": name, "value": str(value)} for name, value in variables.items()]
        return {
            "name": name,
            "image": IMAGE,
            "imagePullPolicy": "Never",
            "command": command,
            "env": environment,
        }

    return {
        "nodeName": NODE,
        "restartPolicy": restart,
        "terminationGracePeriodSeconds": 1,
        "securityContext": {"runAsUser": 1000, "runAsGroup": 1000},
        "containers": [container("pytorch", ["sh", "-c", script.replace("$", "$$")])],
    }


def pod(name, labels, pod_spec):
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": pod_spec}


def ask(cluster, program, *arguments, namespace=NAMESPACE):
    done = cluster.run(program, *arguments, "--namespace", namespace, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def has_printed(cluster, name, words, namespace=NAMESPACE):
    return words in cluster.run("kubectl", "logs", "-n", namespace, name).stdout


@pytest.fixture(scope="module")
def hung(cluster):
    """The name of a job of two pods, whose culprit is in the second."""
    labels = {"training.kubeflow.org/job-name": "bert"}
    shared = {"TRAIN": TRAIN, "WORLD_SIZE": 2, "MASTER_PORT": 29500, "GLOO_SOCKET_IFNAME": "eth0"}
    first = spec("export MASTER_ADDR=$(hostname -i)" + LAUNCH, RANK=0, **shared)
    cluster.create(pod("bert-master-0", labels, first))
    selector = "training.kubeflow.org/job-name=bert"
    address = wait_until(lambda: cluster.pods(selector)[0]["status"].get("podIP"), 400)
    cluster.create(pod("bert-worker-0", labels, spec(LAUNCH, RANK=1, MASTER_ADDR=address, **shared)))
    wait_until(lambda: has_printed(cluster, "bert-worker-0", "stuck"), 600)
    return "bert"


def test_the_culprit_is_named_with_its_pod_and_node(cluster, hung):
    options = ["--k8s", hung, "--node-timeout", 90]
    report = ask(cluster, built_bundle(), "why-hang", *options)
    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("hung", "file-io", [1]), report
    end = report["chain"][-1]
    assert (end["host"], end["node"], end["function"]) == ("bert-worker-0", NODE, "read_labels")
    assert (report["ranks_seen"], report["other_jobs"], report["gaps"]) == (2, [], [])
    for one in cluster.pods("training.kubeflow.org/job-name=bert"):
        assert one["status"]["containerStatuses"][0]["restartCount"] == 0
        assert "ephemeralContainers" not in one["spec"]
        assert "gpudoctor" not in cluster.kubectl(
            "exec", "-n", NAMESPACE, one["metadata"]["name"], "--", "ls", "/tmp"
        )


def test_an_installed_gpudoctor_suggests_send_and_then_sends(cluster, hung):
    options = ["--k8s", f"pytorchjob/{hung}", "--node-timeout", 90]
    assert "--send" in ask(cluster, GPUDOCTOR, "why-hang", *options)["gaps"][0]["fix"]
    assert "read_labels" in json.dumps(ask(cluster, GPUDOCTOR, "stacks", *options, "--send", built_bundle()))
    checks = ask(cluster, GPUDOCTOR, "check", *options, "--watch=0", "--send", built_bundle())["checks"]
    assert {check["host"] for check in checks} == {"bert-master-0", "bert-worker-0"}


def test_a_debug_container_is_refused_under_baseline(cluster, hung):
    done = cluster.run(
        built_bundle(), "why-hang", "--k8s", hung, "--namespace", NAMESPACE, "--debug-container", IMAGE
    )
    assert (done.returncode, "PodSecurity" in done.stderr) == (2, True), done.stderr


def test_where_ptrace_is_forbidden_a_debug_container_helps_and_is_reused(cluster):
    closed = "import ctypes, time\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # PR_SET_DUMPABLE\n"
    closed += "def nap(): print('up', flush=True); time.sleep(9999)\nnap()"
    cluster.create(pod("closed", {"app": "closed"}, spec('exec python -c "$CODE"', CODE=closed)), "default")
    wait_until(lambda: has_printed(cluster, "closed", "up", "default"), 400)
    look = [built_bundle(), "why-hang", 1, "--k8s", "app=closed", "--node-timeout", 90]
    assert "--debug-container" in json.dumps(ask(cluster, *look, namespace="default")["gaps"])
    for _ in range(2):
        report = ask(cluster, *look, "--debug-container", IMAGE, namespace="default")
        assert report["chain"][-1]["function"] == "nap"
    assert len(cluster.pods("app=closed", "default")[0]["spec"]["ephemeralContainers"]) == 1


def test_explain_reads_a_jobs_whole_log(cluster):
    script = "echo 'RuntimeError: CUDA error: an illegal memory access was encountered'"
    script += "; yes cleaning | head -50; exit 1"
    job = {"backoffLimit": 0, "template": {"spec": spec(script)}}
    cluster.create({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "crash"}, "spec": job})
    cluster.kubectl("wait", "-n", NAMESPACE, "--for=condition=Failed", "job/crash", "--timeout=300s")
    report = ask(cluster, GPUDOCTOR, "explain", "--k8s", "crash")
    assert (report["verdict"], report["cause"]) == ("failed", "cuda-context-corrupt")
    assert report["findings"][0]["evidence"][0].startswith("pod/crash-")


def test_explain_finds_an_oom_kill_in_the_previous_container(cluster):
    script = "[ -e /dev/shm/again ] && echo again && exec sleep 9999"
    script += "; touch /dev/shm/again; echo step 1; exec tail /dev/zero"
    hungry = spec(script, restart="Always")
    hungry["containers"][0]["resources"] = {"limits": {"memory": "32Mi"}}
    cluster.create(pod("hungry", {}, hungry))
    wait_until(lambda: has_printed(cluster, "hungry", "again"), 400)
    report = ask(cluster, GPUDOCTOR, "explain", "--k8s", "hungry")
    assert (report["verdict"], report["cause"]) == ("failed", "host-oom"), report
