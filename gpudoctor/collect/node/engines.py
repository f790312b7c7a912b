"""Prove that an inference engine has lost its front end, so that no request can reach it again.

A dead parent is no proof: an engine may have been started on its own, or may serve a front end on another node.
"""

from gpudoctor.diagnose.holders.orphans import creator_fate
from gpudoctor.diagnose.processes.roles import is_engine
from gpudoctor.diagnose.processes.tree import ProcessTree
from gpudoctor.frameworks import multiprocessing
from gpudoctor.frameworks.registry.stacks import is_child_entry
from gpudoctor.model.holders import Survey
from gpudoctor.model.process import Process
from gpudoctor.probes.deadline import map_in_children, note_progress
from gpudoctor.probes.holders.connections import is_cut_off, listens
from gpudoctor.probes.proc.procfs import ProcFs

_SECONDS_EACH = 10.0
_EVENT_LOOP = "asyncio/"


def find_abandoned_engines(proc: ProcFs, survey: Survey) -> set[int]:
    """The pids of all parts of such engines. One that cannot be read is left out."""
    tops = [one for one in survey.table.values() if is_engine(one) and creator_fate(one, survey).gone]
    if not tops:
        return set()
    tree = ProcessTree(proc.table())
    answers = map_in_children(lambda top: _abandoned_parts(proc, top, tree), tops, _SECONDS_EACH)
    return {pid for pids in answers if not isinstance(pids, Exception) for pid in pids}


def _abandoned_parts(proc: ProcFs, top: Process, tree: ProcessTree) -> list[int]:
    """All that the dead front end started for its engines, or nothing if any of it may still be of use."""
    # Data-parallel engines talk to each other, so they are judged together.
    siblings = [one for one in tree.table.values() if (one.parent, one.session) == (top.parent, top.session)]
    proc.describe(siblings)
    engines = [one for one in siblings if is_engine(one) and not one.dead]
    trackers = [one for one in siblings if multiprocessing.RESOURCE_TRACKER in " ".join(one.command)]
    parts = [part.pid for engine in engines for part in (engine, *tree.descendants(engine))]
    if not parts or not is_cut_off(proc, {*parts, *(one.pid for one in trackers)}):
        return []
    return parts if all(_needs_its_creator(proc, engine) for engine in engines) else []


def _needs_its_creator(proc: ProcFs, engine: Process) -> bool:
    """Whether a program started it through multiprocessing, and it takes no requests itself."""
    from gpudoctor.probes.job.pyspy import dump_stacks

    note_progress()
    # A process group listens too, and a forked engine has its front end's port.
    if not (engine.communicates or engine.forked) and listens(proc, engine.pid):
        return False
    main = next(thread for thread in dump_stacks(proc.live_task(engine)) if thread.main)
    for frame in main.frames:
        if _EVENT_LOOP in frame.file:
            return False
        if is_child_entry(frame):
            return True
    return False
