"""ZeroMQ, which carries messages between the processes of an inference server."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    threads={"messaging": ("ZMQbg/IO",)},
    waits={"ipc-wait": (FrameSign(r"zmq/sugar/", generic=True),)},
)
