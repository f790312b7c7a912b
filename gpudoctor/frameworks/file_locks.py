"""Libraries of lock files: filelock, portalocker and fasteners."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework, KeptLocals

FRAMEWORK = Framework(
    packages=("filelock",),
    waits={
        "file-lock": (
            FrameSign(r"filelock(/|\.py$)|portalocker/|fasteners/", "acquire _acquire lock __enter__"),
        )
    },
    kept_locals=(KeptLocals("/filelock/", paths=("lock_filename",)),),
)
