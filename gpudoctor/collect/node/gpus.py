"""This node's GPUs, in a form that means the same on any other node."""

from gpudoctor.model.gpus import Gpu
from gpudoctor.probes.gpu.nvml import read_driver
from gpudoctor.probes.proc.procfs import ProcFs


def read_gpus() -> list[Gpu]:
    """Each with only those of its clients that are alive."""
    gpus, proc = read_driver().gpus, ProcFs()
    for gpu in gpus:
        gpu.clients = gpu.clients and [client for client in gpu.clients if proc.process(client.pid)]
    return gpus
