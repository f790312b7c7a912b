"""ROCm's HIP runtime."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    waits={
        "gpu-sync-wait": (FrameSign("", "hipStreamSynchronize hipDeviceSynchronize hipMemcpyWithStream"),)
    },
)
