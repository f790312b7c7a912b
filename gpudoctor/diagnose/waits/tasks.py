"""Work that one process or thread hands to another: a pool's tasks, and calls to actors."""

import re
from collections.abc import Iterable, Sequence

from gpudoctor.causes.wait_codes import SLEEP
from gpudoctor.diagnose.waits.frames import bare_name, is_helper, read_stack
from gpudoctor.diagnose.waits.thread_wait import Wait, wait_of
from gpudoctor.frameworks.registry.stacks import is_users, takes_tasks
from gpudoctor.model.evidence import Member

_POLLS_A_SECOND = 2  # A retry with a back-off wakes less often.
_WORD = re.compile(r"[A-Za-z]\w*")


def leading_wait(member: Member) -> Wait:
    """The wait that stands for a process: its main thread's, unless that only deals tasks out to other threads."""
    main = wait_of(member)
    if not (main.idle and is_worker(main)):
        return main
    return min(tasks_of(member), key=lambda task: not task.in_users_code, default=main)


def is_worker(wait: Wait) -> bool:
    """Whether its thread runs tasks, or waits for one."""
    return takes_tasks(wait.thread.frames)


def tasks_of(member: Member) -> list[Wait]:
    """The waits of those of its threads that are in the middle of a task."""
    threads = (one for one in member.threads if takes_tasks(one.frames) and not is_helper(one))
    waits = (wait_of(member, thread) for thread in threads)
    return [wait for wait in waits if not wait.idle]


def awaits_tasks(wait: Wait) -> bool:
    """Whether it waits for work that it has handed over, which no idle server does."""
    return wait.shows("pool") or wait.shows("remote-call")


def polls_in_a_library(wait: Wait) -> bool:
    """Whether a library's code naps and wakes all the time, as a pool that we do not know may."""
    if wait.mechanism != SLEEP or wait.phase or wait.activity is None or not wait.thread.frames:
        return False
    wakes_often = wait.activity.slices >= _POLLS_A_SECOND * wait.activity.seconds
    return wakes_often and not read_stack(wait.thread.frames).user_on_top


def named_by(caller: Wait, tasks: Iterable[Wait]) -> list[Wait]:
    """The tasks whose function the caller's line names; failing that, those whose class it names."""
    words = {word.lower() for word in _WORD.findall(caller.thread.source or "")}
    names = [(task, *_class_and_function(task)) for task in tasks]
    by_function = [task for task, _, function in names if function in words]
    return by_function or [task for task, owner, _ in names if owner in words]


def may_run_coroutines(members: Sequence[Member]) -> bool:
    """Whether a worker has an event loop. A call that is suspended in one shows on no stack."""
    workers = (member for member in members if is_worker(wait_of(member)))
    frames = (frame for member in workers for thread in member.threads for frame in thread.frames)
    return any(frame.file.endswith("asyncio/base_events.py") or "uvloop" in frame.file for frame in frames)


def _class_and_function(task: Wait) -> tuple[str, str]:
    """The names, in lower case, of the user's function that a task began in."""
    entry = next(filter(is_users, reversed(task.thread.frames)), None)
    if entry is None:
        return "", ""
    return entry.function.rpartition(".")[0].lower(), bare_name(entry).lower()
