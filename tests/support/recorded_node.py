"""Surveys rebuilt from /proc and NVML as they were recorded on an H100 and an H200, with driver 580."""

import json

from gpudoctor.model.gpus import Client, Driver, Gpu
from gpudoctor.model.holders import Hold, Survey
from gpudoctor.model.process import Process
from gpudoctor.readers.proc.procfs import parse_environ, parse_stat
from tests.support.cli import DATA


def recorded_node(name):
    recording = json.loads((DATA / f"holders/{name}.json").read_text())
    # On that machine even root could not inspect pid 1.
    init = Process(pid=1, name="init", state="S", parent=0, group=1, session=1, uid=0, command=["/init"])
    survey = Survey(devices=["/dev/nvidia0"], table={1: init}, uninspected={1})
    for entry in recording["processes"]:
        process = parse_stat(entry["stat"].encode())
        process.uid, process.command, process.has_framework = 0, entry["cmdline"], True
        process.environment = parse_environ("\0".join(entry["environ"]).encode())
        survey.table[process.pid] = process
        if devices := sorted({*entry["fds"], *entry["mapped"]}):
            survey.holds[process.pid] = [
                Hold(device=device, fds=entry["fds"].get(device, []), mapped=device in entry["mapped"])
                for device in devices
            ]
    nvml = recording["nvml"]
    gpu = Gpu(
        index=0, minor=nvml["minor"], name=nvml["name"], memory_total=nvml["total"], memory_used=nvml["used"]
    )
    gpu.clients = [Client(pid=int(pid), memory=memory) for pid, memory in nvml["compute"].items()]
    return survey, Driver(state="ok", version=nvml["driver"], gpus=[gpu])
