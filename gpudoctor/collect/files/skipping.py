"""Which files of a folder are no output of a job. A file that the user names is read, unless it is a script."""

import re

from gpudoctor.collect.files.names import is_named_like_a_log
from gpudoctor.model.errors import UserError
from gpudoctor.model.findings import SKIPPED, UNREAD, Gap

_NAME_IT = "name any that is a log"

_SCRIPT = re.compile(r"\.(?:py|sh)$")
_PIPE_TEXT_OR_NUMBERED = re.compile(r"^stdin$|^/(?:dev|proc)/|\.txt$|\d{3}[^/]*$")
# Code and settings mention errors without having had any. Nobody takes these for logs, so they go unsaid.
_NEVER_OUTPUT = re.compile(
    r"\.(?:py[ci]?|sh|sbatch|slurm|ya?ml|toml|ini|cfg|lock|c|cc|cpp|cuh?|h|hpp|js|css|html|xml|patch|diff|so"
    r"|safetensors|pth?|ckpt|bin|onnx|np[yz]|h5|parquet|arrow|wandb|png|jpe?g|gif|svg|pdf|mp[34]|wav)$"
    r"|(?:^|/)(?:\.git\w*|\.hydra|\.idea|\.vscode|\.?venv|\.ipynb_checkpoints|\.\w+_cache|\._[^/]*|\.ds_store"
    r"|__macosx|__pycache__|site-packages|node_modules|[^/]*\.egg-info|events\.out\.tfevents[^/]*"
    r"|makefile|dockerfile|licen[cs]e(?:\.\w+)?|requirements[^/]*\.txt|wandb-\w+\.json)$"
    # wandb's own logs are about its uploads. What the job printed is in files/output.log.
    r"|(?:^|/)(?:wandb|run-\d{8}_\d{6}-[^/]+/logs)/(?:debug[^/]*\.log|latest-run)$"
    r"|run-\d{8}_\d{6}-[^/]+/files/media$",
    re.IGNORECASE,
)
_DOCUMENT = re.compile(r"\.(?:md|rst|tex|ipynb)$|^(?:readme|changelog)", re.IGNORECASE)
_PICKLE = re.compile(r"\.(?:pkl|pickle)$")
_DUMP = re.compile(r"rank|trace|dump|record|nccl|\bfr(?![a-z])", re.IGNORECASE)
_HIDDEN = re.compile(r"\.(?!\.?$|.*(?:log|out|err))")  # But for the likes of .logs and .slurm_output.
_TABLE = re.compile(r"\.(?:json|jsonl|ndjson|csv|tsv)(?:\.\w+)?$", re.IGNORECASE)


class NoLog(UserError):
    """A file that was only come across in a folder holds something else than a job's output."""


class Empty(UserError):
    """There was nothing to read, so nothing was missed."""


def is_never_output(path: str) -> bool:
    return _NEVER_OUTPUT.search(path) is not None


def is_script(path: str, head: bytes) -> bool:
    """A `#!` alone proves little, because many batch scripts begin by printing themselves into their log."""
    may_be_a_log = is_named_like_a_log(path) or _PIPE_TEXT_OR_NUMBERED.search(path)
    return bool(_SCRIPT.search(path)) or (head.startswith(b"#!") and not may_be_a_log)


def skipped_by_name(path: str) -> Gap | None:
    """The gap for a file or folder that is left out, though it might hold a log."""
    name = path.rpartition("/")[2]
    if _HIDDEN.match(name):
        return Gap(path, "hidden files and folders are skipped", _NAME_IT, SKIPPED)
    if _DOCUMENT.search(name) or (_PICKLE.search(name) and not _DUMP.search(name)):
        return skipped_data(path)
    return None


def skipped_data(path: str) -> Gap:
    return Gap(path, "documents and data are skipped", _NAME_IT, SKIPPED)


def is_table(path: str) -> bool:
    return _TABLE.search(path) is not None


def gap_for(path: str, error: UserError) -> Gap:
    if isinstance(error, NoLog):
        return skipped_data(path)
    return Gap(path, error.problem, error.fix, SKIPPED if isinstance(error, Empty) else UNREAD)
