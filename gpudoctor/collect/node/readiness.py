"""What a job would find on this node: GPUs, torch, settings, and the addresses that it would use."""

import contextlib
import os
import resource
import shutil
import sys
import time
from collections.abc import Mapping
from importlib.resources import files

import msgspec

from gpudoctor.diagnose.holders.visible_devices import order_is_known, visible_gpus
from gpudoctor.injob import describe_torch
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver, Gpu
from gpudoctor.model.preflight import Describe, Installed, NodeFacts
from gpudoctor.probes.bundle import own_bundle
from gpudoctor.probes.deadline import NoAnswer, in_child, map_in_children
from gpudoctor.probes.gpu.nvml import read_driver
from gpudoctor.probes.preflight.choices import gloo_choices, nccl_choice, resolve
from gpudoctor.probes.preflight.listener import is_free, spare_ports
from gpudoctor.probes.proc.addresses import read_network
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.probes.programs import run_program
from gpudoctor.readers.proc.procfs import text
from gpudoctor.readers.text.secrets import mask_command

SECONDS_TO_DESCRIBE = 60.0

_SECONDS_TO_RESOLVE = 12.0  # Two name servers that are down take ten.
_SECONDS_FOR_PYTHON = 20.0
_SECONDS_TO_READ = 2.0
_SPARE_PORTS = 16
_IDLE_BYTES = 1 << 30  # The driver keeps some hundreds of MiB of an idle GPU for itself.
_LIBRARY_VARIABLES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_GLOO_")
_LIMITS = {"-l": resource.RLIMIT_MEMLOCK, "-n": resource.RLIMIT_NOFILE, "-s": resource.RLIMIT_STACK}
_UNKNOWN_ORDER = Gap(
    "which GPUs CUDA_VISIBLE_DEVICES means",
    "they are of mixed models, which CUDA numbers in an order of its own",
    "list UUIDs in that variable, or set CUDA_DEVICE_ORDER=PCI_BUS_ID, for the job and for preflight",
)


def describe_node(task: Describe) -> NodeFacts:
    environment = os.environ | task.variables
    variables = _nccl_files(environment) | environment
    network, driver = read_network(ProcFs()), read_driver()
    names = [network.hostname, task.master.address]
    own_name, master = (
        [] if isinstance(one, Exception) else one
        for one in map_in_children(resolve, names, _SECONDS_TO_RESOLVE, width=2)
    )
    facts = NodeFacts(
        network=network,
        driver=driver.version,
        gpus=[gpu.name or "unreadable GPU" for gpu in _usable_gpus(driver, environment)],
        free_gpus=free_gpus(driver, environment),
        gpu_gaps=driver.gaps + ([_UNKNOWN_ORDER] if _choice_is_unknown(driver, environment) else []),
        variables={
            name: _masked(name, variables[name]) for name in variables if name.startswith(_LIBRARY_VARIABLES)
        },
        limits={option: resource.getrlimit(kind)[0] for option, kind in _LIMITS.items()},
        own_name=own_name,
        master=master,
        port_is_free=is_free(task.master.port),
        spare_ports=spare_ports(_SPARE_PORTS),
        choices={
            "gloo": gloo_choices(variables, network.interfaces, network.hostname, own_name),
            "nccl": [nccl_choice(variables, network.interfaces)],
        },
    )
    with contextlib.suppress(OSError):
        facts.shm_bytes = shutil.disk_usage("/dev/shm").total
    facts.installed, facts.python_gap = _find_torch(task.python, environment)
    facts.clock = time.time()
    return facts


def free_gpus(driver: Driver, environment: Mapping[str, str]) -> list[str]:
    """The UUIDs of the job's GPUs that are known to be idle. Another container's process shows only by its memory."""
    if _choice_is_unknown(driver, environment):
        return []

    def is_idle(gpu: Gpu) -> bool:
        is_empty = gpu.clients == [] and gpu.memory_used is not None and gpu.memory_used < _IDLE_BYTES
        return is_empty and not (gpu.fault or gpu.instances or gpu.utilisation)

    return [gpu.uuid for gpu in _usable_gpus(driver, environment) if gpu.uuid and is_idle(gpu)]


def _usable_gpus(driver: Driver, environment: Mapping[str, str]) -> list[Gpu]:
    allowed = [gpu for gpu in driver.gpus if gpu.fault != "denied"]
    visible = visible_gpus(environment.get("CUDA_VISIBLE_DEVICES"), allowed)
    return [gpu for gpu in allowed if gpu.index in visible]


def _choice_is_unknown(driver: Driver, environment: Mapping[str, str]) -> bool:
    """Whether CUDA_VISIBLE_DEVICES picks some of the GPUs, by numbers that we cannot follow."""
    allowed = [gpu for gpu in driver.gpus if gpu.fault != "denied"]
    if environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return False
    picks_some = 0 < len(_usable_gpus(driver, environment)) < len(allowed)
    return picks_some and not order_is_known(environment.get("CUDA_VISIBLE_DEVICES"), allowed)


def _masked(name: str, value: str) -> str:
    return mask_command([f"{name}={value}"])[0].partition("=")[2]


def _nccl_files(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that NCCL reads from files. The first to set one wins (NCCL, src/misc/param.cc)."""
    own = environment.get("NCCL_CONF_FILE") or os.path.join(environment.get("HOME", "/"), ".nccl.conf")
    variables: dict[str, str] = {}
    for path in (own, "/etc/nccl.conf"):
        with contextlib.suppress(NoAnswer):
            content = in_child(lambda: ProcFs("").read(path) or b"", _SECONDS_TO_READ)  # noqa: B023
            for name, equals, value in (line.partition("=") for line in text(content).splitlines()):
                if equals and name.startswith("NCCL_"):
                    variables.setdefault(name, value)
    return variables


def _find_torch(python: str | None, environment: Mapping[str, str]) -> tuple[Installed | None, Gap | None]:
    """In the Python that was named; with none, in that on the PATH and then in our own."""
    on_path = shutil.which("python3", path=environment.get("PATH"))
    usual = dict.fromkeys(filter(None, [on_path, None if own_bundle() else sys.executable]))
    script = files("gpudoctor.injob").joinpath("describe_torch.py").read_text()
    trouble = f"{python} has no torch" if python else None
    for path in [python] if python else usual:
        try:
            output = run_program([path, "-B", "-c", script], _SECONDS_FOR_PYTHON, environment)
        except OSError as error:
            trouble = f"{path} cannot be run ({error.strerror})"
            continue
        _, mark, answer = text(output.stdout).rpartition(describe_torch.MARK)
        if not mark:
            trouble = f"{path} did not say which torch it has"
        elif installed := msgspec.json.decode(answer.partition("\n")[0], type=Installed | None):
            installed.python = os.path.abspath(shutil.which(path, path=environment.get("PATH")) or path)
            return installed, None
    return None, Gap("torch", trouble, "name the job's Python with --python") if trouble else None
