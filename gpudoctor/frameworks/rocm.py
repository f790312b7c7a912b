"""ROCm's HIP and HSA runtimes."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    waits={
        "gpu-sync-wait": (
            FrameSign(
                "", "hipStreamSynchronize hipDeviceSynchronize hipEventSynchronize hipMemcpyWithStream"
            ),
            FrameSign("", "hsa_signal_wait_scacquire hsa_signal_wait_relaxed"),
        )
    },
)
