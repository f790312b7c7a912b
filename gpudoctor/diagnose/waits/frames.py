"""Read a stack: whose code each frame is, and which signs of the catalogue it shows."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpudoctor.causes import waits
from gpudoctor.causes.entry import Cause, FrameSign
from gpudoctor.causes.libraries import is_users
from gpudoctor.causes.waits_peers import OPERATIONS
from gpudoctor.model.stacks import Frame, Thread

# Threads that libraries keep in the background. They look blocked, or busy, in every job.
_HELPERS = re.compile(
    r"(?:queues\.py:_feed|pin_memory\.py:_pin_memory_loop|tqdm/_monitor\.py:run|subproc_pool\.py:_read_thread"
    r"|resource_sharer\.py:_serve|pool\.py:_handle_\w+|futures/process\.py:run|event_file_writer\.py:_?run"
    r"|(?:wandb|sentry_sdk|ipykernel|debugpy|mlflow|opentelemetry|fsspec)/.*"
    r"|:\w*(?:watchdog|heartbeat|usage_worker)\w*)$"
)
_TRAINING = re.compile(r"torch/(?:autograd|optim|nn/modules|utils/data)/")
_SIGNS = [
    (cause, sign, re.compile(sign.path), sign.functions.split())
    for cause in waits.CAUSES
    for sign in cause.frames
]


class SignMatch(NamedTuple):
    cause: Cause
    sign: FrameSign


class StackReading(NamedTuple):
    phase: SignMatch | None  # The outermost phase.
    mechanism: SignMatch | None  # What the library code on top of the stack waits in.
    idle: bool
    operation: str | None
    user_frame: Frame | None  # The innermost frame of the user's own code.
    user_on_top: bool


def bare_name(frame: Frame) -> str:
    if frame.native:
        return frame.function.partition("(")[0].rpartition("::")[2].strip()
    return frame.function.rpartition(".")[2]


def own_frames(frames: Sequence[Frame]) -> Sequence[Frame]:
    """A forked child's stack runs on into its parent's, as that stood at the fork."""
    for depth, frame in enumerate(frames):
        if frame.function.endswith("_worker_loop") or (
            frame.function.endswith("_bootstrap") and frame.file.endswith("process.py")
        ):
            return frames[: depth + 1]
    return frames


def is_helper(thread: Thread) -> bool:
    if thread.main:
        return False
    entry = [frame for frame in thread.frames if not frame.native and not frame.file.endswith("threading.py")]
    return not entry or bool(_HELPERS.search(f"{entry[-1].file}:{bare_name(entry[-1])}"))


def is_training(frames: Sequence[Frame]) -> bool:
    return any(_TRAINING.search(frame.file) for frame in frames)


def read_stack(frames: Sequence[Frame]) -> StackReading:
    return _read_stack(tuple(frames))


@functools.lru_cache(maxsize=1024)  # Thousands of ranks share a handful of stacks.
def _read_stack(whole: tuple[Frame, ...]) -> StackReading:
    phase = mechanism = operation = user_frame = None
    idle, on_top, library_calls = False, True, 0
    frames = own_frames(whole)
    for frame in frames:
        signal = _signal(frame)
        if signal and signal.cause.phase:
            phase = signal
        elif signal and on_top and signal.sign.idle:
            # A worker's loop is idle only while it waits for work, not while it does some.
            idle = idle or bool(mechanism and mechanism.sign.generic) or library_calls <= 1
            on_top = False
        elif signal and on_top and (mechanism is None or _says_more(signal, mechanism)):
            mechanism = signal
        if on_top and mechanism and mechanism.cause.code == "collective-wait":
            operation = operation or OPERATIONS.get(bare_name(frame))
        if is_users(frame) and not (signal and signal.sign.path):
            user_frame, on_top = user_frame or frame, False
        library_calls += not frame.native
    top = next((frame for frame in frames if not frame.native), None)
    return StackReading(phase, mechanism, idle, operation, user_frame, top is not None and top is user_frame)


def _says_more(outer: SignMatch, inner: SignMatch) -> bool:
    if inner.cause.code == "gpu-sync-wait":
        return outer.cause.code == "collective-wait"
    # Logging and file helpers call each other freely; only a queue renames the plumbing beneath it.
    return inner.sign.generic and (not outer.sign.generic or outer.cause.code in ("lock-wait", "ipc-wait"))


@functools.lru_cache(maxsize=8192)
def _signal(frame: Frame) -> SignMatch | None:
    name = bare_name(frame)
    for cause, sign, path, functions in _SIGNS:
        if (name in functions or not functions) and path.search(frame.file):
            return SignMatch(cause, sign)
    return None
