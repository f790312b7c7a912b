"""Hugging Face: transformers, datasets, safetensors and the Hub's client."""

from gpudoctor.causes.entry import FrameSign
from gpudoctor.causes.remedy import Remedy
from gpudoctor.frameworks.multiprocessing import AWAITS_POOL
from gpudoctor.frameworks.registry.entry import FinishLine, Framework

FRAMEWORK = Framework(
    packages=("transformers", "datasets", "huggingface_hub"),
    waits={
        "checkpoint-wait": (
            FrameSign(r"safetensors/\w+\.py$", "save_file save_model load_file"),
            FrameSign("", "save_pretrained"),
        ),
        "ipc-wait": (
            # `map` with num_proc, which polls a manager's queue for its workers' results.
            FrameSign(r"datasets/utils/py_utils\.py$", "iflatmap_unordered", AWAITS_POOL, tag="pool"),
        ),
        "file-lock": (FrameSign(r"huggingface_hub/utils/_fixes\.py$", "WeakFileLock"),),
        "stdin-wait": (FrameSign(r"dynamic_module_utils\.py$", "resolve_trust_remote_code"),),
    },
    finish_lines=(
        FinishLine("train_runtime", skimmed=True),
        FinishLine("metrics *****", r"^\*{5} (?:eval|predict|test) metrics"),
    ),
    remedies={
        "network-io": (
            Remedy(
                condition="it waits for the Hub",
                path="huggingface_hub/",
                text="Fetch models and data before the job starts, and set HF_HUB_OFFLINE=1.",
            ),
        )
    },
)
