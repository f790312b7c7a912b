"""DeepEP, which carries tokens between the experts of a model."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

_CALLS = "dispatch combine internode_dispatch internode_combine low_latency_dispatch low_latency_combine"

FRAMEWORK = Framework(
    packages=("deep_ep",),
    waits={"collective-wait": (FrameSign(r"deep_ep/", _CALLS),)},
)
