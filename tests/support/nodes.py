"""Nodes without a cluster: PID namespaces inside a sandbox, which `--exec` reaches through nsenter."""

import subprocess
import sys

import psutil

_INIT = "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); signal.pause()"


class Nodes:
    def __init__(self, folder, *hosts):
        self._enter = folder / "enter"
        cases = "".join(f"{host}) init={_boot()};; " for host in hosts)
        self._enter.write_text(
            f"#!/bin/sh\ncase $1 in {cases}*) echo no such node >&2; exit 1;; esac\n"
            'shift; exec nsenter --pid --mount --target=$init --wd="$PWD" "$@"\n'
        )
        self._enter.chmod(0o755)

    def on(self, host):
        """A prefix that runs a command on a node."""
        return [str(self._enter), host]

    def options(self, hosts):
        return ["--hosts", hosts, "--exec", f"{self._enter} {{host}}", "--node-timeout", "60"]

    def has(self, host, pid):
        return subprocess.run([*self.on(host), "test", "-e", f"/proc/{pid}/fd/0"]).returncode == 0


def _boot():
    command = ["unshare", "--pid", "--fork", "--mount-proc", sys.executable, "-S", "-c", _INIT]
    unshare = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert unshare.stdout.readline()
    return psutil.Process(unshare.pid).children()[0].pid
