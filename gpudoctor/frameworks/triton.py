"""Triton and FlashInfer, which build kernels while the job runs."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    packages=("triton",),
    waits={"compile-wait": (FrameSign(r"triton/(compiler/|runtime/(build|cache)\.py$)|flashinfer/jit/"),)},
)
