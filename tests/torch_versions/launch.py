"""Start the jobs in programs/ on a pretend node."""

from pathlib import Path

from tests.support.cli import wait_until

PROGRAMS = Path(__file__).with_name("programs")
RANKS = 3
# A first run compiles torch's bytecode, which takes minutes on a busy machine.
PATIENCE_SECONDS = 600


class Launch:
    """Three ranks under torchrun. `jobs` ends them with the test."""

    def __init__(self, jobs, torch, node, program, *arguments, **variables):
        self._folder = jobs.folder
        self._log = jobs.folder / "job.log"
        command = [*torch.torchrun(RANKS), PROGRAMS / program, *arguments]
        with open(self._log, "w") as log:
            self._launcher = jobs.start(*command, env={**node.variables, **variables}, stdout=log, stderr=log)

    def log(self):
        return self._log.read_text()

    def ready_ranks(self):
        """Wait until every rank has written its pid, and return these in the order of the ranks."""
        files = [self._folder / f"ready-{rank}" for rank in range(RANKS)]

        def all_written():
            assert self._launcher.poll() is None, self.log()
            return all(file.exists() and file.read_text() for file in files)

        wait_until(all_written, PATIENCE_SECONDS)
        return [int(file.read_text()) for file in files]

    def status(self):
        return self._launcher.wait(PATIENCE_SECONDS)
