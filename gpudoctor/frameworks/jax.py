"""JAX, and Orbax for its checkpoints."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    libraries=("/jaxlib/",),
    packages=("jax",),
    waits={
        "checkpoint-wait": (FrameSign(r"orbax/checkpoint/"),),
        "compile-wait": (FrameSign(r"jax/_src/compiler\.py$"),),
        "rendezvous-wait": (FrameSign(r"jax/_src/distributed\.py$", "initialize"),),
        "collective-wait": (FrameSign(r"multihost_utils\.py$"),),
        "gpu-sync-wait": (FrameSign("", "block_until_ready"),),
    },
    gpu_lines=(r"CudaDevice\(",),
)
