"""uvloop, the event loop under uvicorn. It is written in C, so an idle one shows no frame of its own."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    packages=("uvloop",),
    waits={"ipc-wait": (FrameSign(r"asyncio/runners\.py$|uvloop/__init__\.py$", "run", idle=True),)},
)
