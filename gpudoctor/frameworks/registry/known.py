"""Find the frameworks' files, and gather what they say."""

import importlib
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

from gpudoctor import frameworks
from gpudoctor.frameworks.registry.entry import Framework, ThreadMeaning
from gpudoctor.model.errors import UserError

SWITCHED_OFF = "GPUDOCTOR_WITHOUT_FRAMEWORKS"  # Files to leave out, for tests: `ray,vllm`.

T = TypeVar("T")


def _file_names() -> list[str]:
    files = (os.path.splitext(name) for name in os.listdir(frameworks.__path__[0]))
    return sorted(stem for stem, suffix in files if suffix == ".py" and stem[0].isalpha())


def _load() -> dict[str, Framework]:
    names = _file_names()
    off = os.environ.get(SWITCHED_OFF, "").replace(",", " ").split()
    for name in off:
        if name not in names:
            raise UserError(
                f"{SWITCHED_OFF} has an unknown name, {name!r}", f"choose from {', '.join(names)}"
            )
    return {
        name: importlib.import_module(f"{frameworks.__name__}.{name}").FRAMEWORK
        for name in names
        if name not in off
    }


FRAMEWORKS = _load()


def gather(field: Callable[[Framework], Iterable[T]]) -> tuple[T, ...]:
    """One field of every framework, in the order of the files' names."""
    return tuple(item for framework in FRAMEWORKS.values() for item in field(framework))


def thread_names(meaning: ThreadMeaning) -> tuple[str, ...]:
    """How the names of the threads with this meaning begin."""
    return gather(lambda framework: framework.threads.get(meaning, ()))


def variable_names() -> set[str]:
    """Every environment variable that a framework's file names."""
    names = set(gather(lambda one: one.launch_variables + one.weak_launch_variables + one.other_variables))
    for one in gather(lambda framework: framework.rank_variables):
        names.update((one.rank, one.local_rank, one.world_size, one.local_size, one.node_rank))
    return names - {""}
