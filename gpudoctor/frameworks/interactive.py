"""Notebooks, debuggers and prompts: ipykernel, IPython's debugger, debugpy and click."""

import re

from gpudoctor.causes.entry import FrameSign
from gpudoctor.frameworks.registry.entry import Framework

# ipykernel names a cell after a hash of its text, and writes no such file unless it is being debugged.
CELL_FILE = re.compile(r"(?:^|/)ipykernel_\d+/(?P<hash>\d+)\.py$")
CELL_HASH_SEED = 0xC70F6907
HISTORY_FILE = "history.sqlite"

FRAMEWORK = Framework(
    module_labels={"ipykernel_launcher": "Jupyter kernel", "ipykernel": "Jupyter kernel"},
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
