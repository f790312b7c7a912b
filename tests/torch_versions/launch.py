"""Start the jobs in programs/ on a pretend node."""

from pathlib import Path

from tests.support.cli import wait_until

PROGRAMS = Path(__file__).with_name("programs")
RANKS = 3
# A first run compiles torch's bytecode, which takes minutes on a busy machine.
PATIENCE_SECONDS = 600


def release(torch):
    return tuple(map(int, torch.version.split(".")[:2]))


def has_nccl2(torch):
    return release(torch) >= (2, 15)


class Launch:
    """Three ranks under torchrun. `jobs` ends them with the test."""

    def __init__(self, jobs, torch, node, program, *arguments, under=(), **variables):
        self._folder = jobs.folder
        self._log = jobs.folder / "job.log"
        command = [*under, *torch.torchrun(RANKS), PROGRAMS / program, *arguments]
        variables["XDG_CACHE_HOME"] = str(jobs.folder)  # Where torch dumps, unless it is told otherwise.
        with open(self._log, "w") as log:
            self._launcher = jobs.start(*command, env={**node.variables, **variables}, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        def holds():
            assert self._launcher.poll() is None, self.log()
            return condition()

        wait_until(holds, PATIENCE_SECONDS)

    def ready_ranks(self):
        """Wait until every rank has written its pid, and return these in the order of the ranks."""
        files = [self._folder / f"ready-{rank}" for rank in range(RANKS)]
        self.wait_until(lambda: all(file.exists() and file.read_text() for file in files))
        return [int(file.read_text()) for file in files]

    def status(self):
        return self._launcher.wait(PATIENCE_SECONDS)
