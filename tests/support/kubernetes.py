"""A real API server, Job controller, kubelet and containerd, in namespaces and cgroups of their own.

The one image is busybox. Every container is also lent this machine's libraries, Python and torch, read-only,
which stands in for a stock training image of several gigabytes. gpudoctor is not among them.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.support.cli import wait_until
from tests.support.pretend_gpu.cache import cached, run
from tests.support.sandbox import can_sandbox

IMAGE = "test.invalid/stock:1"
NODE = "gpu-node-7"
NAMESPACE = "training"

_ADDRESS = "10.98.0.1"
_CGROUPS = Path("/sys/fs/cgroup")
_CNI = "/usr/lib/cni"
_UNSHARE = "unshare --net --uts --ipc --mount --pid --cgroup --fork --mount-proc --kill-child"
_INIT = (
    "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
)
# The kubelet insists on these, which hold for the whole machine. It is shown private files in their place.
_KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTAINERD = """
version = 2
root = "/var/lib/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {{ bin_dir = "{cni}", conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "native"
runtimes.runc = {{ runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{folder}/base.json" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "failCgroupV1": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "protectKernelDefaults": True,
    "resolvConf": "",
}


def require_kubernetes():
    """Return the folder of Kubernetes' programs."""
    if not all(map(shutil.which, ("containerd", "runc", "busybox"))) or not os.path.isdir(_CNI):
        pytest.fail("run .ci/install-packages", pytrace=False)
    if not can_sandbox() or not shutil.which("micromamba"):
        pytest.skip("needs root, leave to make namespaces, and micromamba")
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
    packages = ["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd"]
    return (
        cached("kubernetes-1.34", lambda folder: run(*create, "--prefix", folder / "env", *packages))
        / "env/bin"
    )


class Kubernetes:
    def __init__(self, folder, programs):
        self.folder = Path(folder)
        path = f"{programs}:{os.environ['PATH']}:/usr/sbin:/sbin"
        self._environment = {
            "PATH": path,
            "HOME": str(folder),
            "KUBECONFIG": f"{folder}/kubeconfig",
            "LANG": "C.UTF-8",
        }
        self._cgroups = []
        self._host = None

    def start(self):
        self._write_configuration()
        self._boot()
        self._shell(self._furnishing())
        self._daemon("containerd", "--config=containerd.toml")
        self._daemon("etcd", "--data-dir=/run/etcd")
        self._daemon(
            "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--advertise-address={_ADDRESS}",
            "--cert-dir=/run/certs", "--token-auth-file=tokens", "--service-cluster-ip-range=10.97.0.0/24",
            "--service-account-key-file=key", "--service-account-signing-key-file=key",
            "--service-account-issuer=test", "--disable-admission-plugins=ServiceAccount",
            "--kubelet-preferred-address-types=InternalIP",
        )  # fmt: skip
        self._await("ctr", "-n", "k8s.io", "images", "import", "--snapshotter=native", "image.tar")
        self._await("kubectl", "get", "--raw=/readyz")
        self._daemon("kubelet", "--config=kubelet.json", "--kubeconfig=kubeconfig", f"--node-ip={_ADDRESS}")
        self._daemon(
            "kube-controller-manager", "--kubeconfig=kubeconfig", "--controllers=job", "--leader-elect=false",
            "--secure-port=0",
        )  # fmt: skip
        self._await("kubectl", "wait", "--for=condition=Ready", f"node/{NODE}")
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        self.create(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE, "labels": labels}}
        )

    def stop(self):
        if self._host:
            with self._host:
                self._host.stdin.close()
        for top in self._cgroups:
            wait_until(lambda top=top: _remove_cgroups(top))

    def run(self, *command, **options):
        enter = [
            *self._in_our_cgroups,
            "nsenter",
            "--all",
            f"--target={self._init}",
            "env",
            f"--chdir={self.folder}",
        ]
        options.setdefault("input", "")
        return subprocess.run(
            [*enter, *map(str, command)],
            env=self._environment,
            capture_output=True,
            text=True,
            timeout=400,
            **options,
        )

    def kubectl(self, *words, **options):
        done = self.run("kubectl", *words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, resource, namespace=NAMESPACE):
        self.kubectl("create", "-n", namespace, "-f", "-", input=json.dumps(resource))

    def pods(self, selector, namespace=NAMESPACE):
        return json.loads(self.kubectl("get", "pods", "-n", namespace, "-l", selector, "-o", "json"))["items"]

    def _await(self, *command):
        wait_until(lambda: self.run(*command).returncode == 0, 400)

    def _shell(self, script):
        done = self.run("sh", "-ec", script)
        assert done.returncode == 0, done.stderr

    def _daemon(self, program, *options):
        self._shell(f"{program} {' '.join(options)} >{program}.log 2>&1 </dev/null &")

    def _boot(self):
        """Start pid 1 in new cgroups below our own, so that all which runc makes can be removed."""
        for controllers, own in _own_cgroups():
            parent = _hierarchy(controllers) / own.lstrip("/")
            self._cgroups.append(cgroup := parent / f"gpudoctor-test-{os.getpid()}")
            cgroup.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems") if controllers == "cpuset" else ():
                (cgroup / name).write_text((parent / name).read_text())
        joins = "".join(f"echo $$ >{cgroup}/cgroup.procs; " for cgroup in self._cgroups)
        self._in_our_cgroups = ["sh", "-ec", f'{joins}exec "$@"', "sh"]
        self._host = subprocess.Popen(
            [*self._in_our_cgroups, *_UNSHARE.split(), sys.executable, "-S", "-c", _INIT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._host.stdout.readline(), "the namespaces could not be made"
        self._init = psutil.Process(self._host.pid).children()[0].pid

    def _furnishing(self):
        lines = [
            f"hostname {NODE}; ip link set lo up; ip addr add {_ADDRESS}/32 dev lo; mount --make-rshared /"
        ]
        lines += [
            f"mount -t tmpfs none {path}" for path in ("/run", "/var/log", "/var/lib", "/opt", "/usr/libexec")
        ]
        # Mounted anew, each hierarchy begins at our own cgroup, and nothing above it can be reached.
        lines.append(
            f"umount --recursive {_CGROUPS}; mount -t sysfs none /sys; mount -t tmpfs none {_CGROUPS}"
        )
        for controllers, _ in _own_cgroups():
            kind = f"cgroup -o {'none,' * ('=' in controllers)}{controllers}" if controllers else "cgroup2"
            lines.append(
                f"mkdir -p {_hierarchy(controllers)}; mount -t {kind} none {_hierarchy(controllers)}"
            )
        for number, (name, value) in enumerate(_KERNEL_SETTINGS.items()):
            lines.append(
                f"echo {value} >/run/setting{number}; mount --bind /run/setting{number} /proc/sys/{name}"
            )
        return "\n".join(lines)

    def _write_configuration(self):
        folder = self.folder
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
        cluster = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        token = os.urandom(16).hex()
        bridge = {
            "type": "bridge",
            "isGateway": True,
            "ipam": {"type": "host-local", "subnet": "10.96.0.0/24"},
        }
        (folder / "cni").mkdir()
        documents = {
            "kubeconfig": {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "test",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "test", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            },
            "kubelet.json": _KUBELET,
            "cni/pods.conflist": {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]},
            "base.json": _base_container(),
        }
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document))
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        (folder / "containerd.toml").write_text(_CONTAINERD.format(image=IMAGE, cni=_CNI, folder=folder))
        (folder / "image.tar").write_bytes(_image())


def _own_cgroups():
    return [line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()]


def _hierarchy(controllers):
    if controllers:
        return _CGROUPS / controllers.removeprefix("name=")
    return _CGROUPS / "unified" if (_CGROUPS / "unified").exists() else _CGROUPS


def _remove_cgroups(top):
    try:
        for folder, _, _ in os.walk(top, topdown=False):
            os.rmdir(folder)
    except OSError:  # Its processes are still dying.
        return False
    return True


def _base_container():
    spec = json.loads(subprocess.run(["ctr", "oci", "spec"], capture_output=True, check=True).stdout)
    packages = Path(find_spec("torch").origin).parents[1]
    lent = {"/lib": "/usr/lib", "/lib64": "/usr/lib64", "/usr/lib": "/usr/lib", "/packages": packages}
    if sys.base_prefix != "/usr":
        lent[sys.base_prefix] = sys.base_prefix
    lent[os.path.realpath(sys.executable)] = os.path.realpath(sys.executable)
    spec["mounts"] = [one for one in spec["mounts"] if one["destination"] != "/run"] + [
        {"destination": inside, "source": str(outside), "type": "bind", "options": ["rbind", "ro"]}
        for inside, outside in lent.items()
    ]
    return spec


def _image():
    applets = subprocess.run(["busybox", "--list"], capture_output=True, text=True).stdout.split()
    files = {
        "bin/busybox": Path(shutil.which("busybox")).read_bytes(),
        "etc/passwd": b"user:x:1000:1000::/:/bin/sh\n",
    }
    links = {f"bin/{name}": "busybox" for name in applets if name != "busybox"}
    layer = _tar(files, {**links, "bin/python": os.path.realpath(sys.executable)}, ("bin", "etc", "tmp"))
    config = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["sleep", "86400"], "Env": ["PATH=/bin", "PYTHONPATH=/packages"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"manifest.json": json.dumps(manifest).encode(), "config.json": json.dumps(config).encode()}
    return _tar({**documents, "layer.tar": layer}, {}, ())


def _tar(files, links, folders):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:

        def add(name, data=b"", mode=0o755, **fields):
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(data), mode
            for field, value in fields.items():
                setattr(entry, field, value)
            archive.addfile(entry, io.BytesIO(data))

        for name in folders:
            add(name, mode=0o1777 if name == "tmp" else 0o755, type=tarfile.DIRTYPE)
        for name, data in files.items():
            add(name, data)
        for name, target in links.items():
            add(name, type=tarfile.SYMTYPE, linkname=target)
    return packed.getvalue()
