"""Notebooks, debuggers and prompts: ipykernel, IPython's debugger, debugpy and click."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

FRAMEWORK = Framework(
    helper_threads=("ipykernel/.*", "debugpy/.*"),
    waits={
        "stdin-wait": (
            FrameSign(
                r"(^|/)(ipdb/\w+|debugger)\.py$", "interaction _cmdloop", "sit{s} at a debugger prompt"
            ),
            FrameSign(r"debugpy/", "wait_for_client", "wait{s} for a debugger to attach"),
            FrameSign(r"click/termui\.py$", "prompt confirm prompt_func"),
        ),
    },
)
