"""Whether a job's own GPUs read or write their memory, which a kernel that only waits does not."""

from collections.abc import Sequence

from gpudoctor.collect.live.sampler import Sampler
from gpudoctor.model.findings import Gap
from gpudoctor.model.gpus import Driver, Gpu
from gpudoctor.model.job import Job
from gpudoctor.probes.gpu.nvml import SECONDS, read_driver


class GpuTraffic:
    """NVML's figure covers a second or less, so it is read several times in a window."""

    def __init__(self, samplers: Sequence[Sampler]) -> None:
        self._samplers = samplers
        self._readings: list[Driver] = []

    @property
    def gaps(self) -> list[Gap]:
        return self._readings[-1].gaps if self._readings else []

    def sample_if_useful(self) -> None:
        """Read NVML if some rank spins on one line, unless it has already failed us."""
        if any(reading.state != "ok" or reading.gaps for reading in self._readings):
            return
        if any(sampler.has_spinning_rank() for sampler in self._samplers):
            self._readings.append(read_driver(SECONDS))

    def seen_on_gpus_of(self, job: Job) -> bool | None:
        """None where NVML gave no figure for any GPU of the job."""
        if not self._readings:
            self._readings.append(read_driver(SECONDS))
        gpus = [gpu for reading in self._readings for gpu in _gpus_of(job, reading)]
        shares = [gpu.memory_utilisation for gpu in gpus if gpu.memory_utilisation is not None]
        return any(shares) if shares else None


def _gpus_of(job: Job, driver: Driver) -> list[Gpu]:
    """Those that list a pid of the job. In a container NVML may list none of them, and then any may be its."""
    listed = [gpu for gpu in driver.gpus if any(client.pid in job.places for client in gpu.clients or ())]
    return listed or driver.gpus
