"""Find the containers that a process's variables lead to, and tell which of them grow. Use a child.

The search starts from the variables and not from the collector's lists. So it finds each container under the name
that its user knows, and a list of millions costs no more than a short one: only its newest items are followed.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

from gpudoctor.frameworks.registry.stacks import is_users
from gpudoctor.model.curves import Point, thinned
from gpudoctor.model.memory import Container, Scope
from gpudoctor.model.stacks import Frame
from gpudoctor.probes.deadline import note_progress
from gpudoctor.probes.job.memory.objects import Form, Objects, PyType
from gpudoctor.probes.job.memory.weights import Scales
from gpudoctor.readers.stacks.pyspy_json import Variable

_GROWABLE: tuple[Form, ...] = ("list", "dict", "set", "deque", "bytes")
_LEAVES: tuple[Form, ...] = ("str", "number", "module", "tensor", "array")
# Those of a function, a method or a class, which lead to the whole interpreter.
_PLUMBING = frozenset(("__builtins__", "__spec__", "__loader__", "__annotations__", "__doc__", "__all__"))
_ITEM = "[...]"  # A key or an index may be the job's data, so it is never shown.
_SAMPLED = 48
_FEWEST_WEIGHED, _WEIGHED = 3, 6
_DEEPEST = 12
_MOST_OBJECTS = 60_000  # For each kind of root.
_MOST_GROWING = 256
_MOST_REPORTED = 12
_MOST_FILES = 12
_POINTS = 40
_FEW_COUNTS = 5
_CHECK_EVERY = 256


class Root(NamedTuple):
    scope: Scope
    owner: str
    file: str


class _Place(NamedTuple):
    """How the search reached an object."""

    root: Root
    name: str
    depth: int = 0
    times: float = 1.0  # How many others it was sampled from.
    holder: PyType | None = None  # The class of the last object on the way that has attributes.
    cached: bool = False
    most: int | None = None


class _Watched(NamedTuple):
    address: int
    kind: PyType
    place: _Place
    lengths: list[tuple[float, int]]  # At each count.


class Found(NamedTuple):
    container: Container
    files: list[str]  # Where a line that adds to it may be, the likeliest first.


class Census:
    def __init__(self, objects: Objects, pid: int) -> None:
        self._objects, self._pid = objects, pid
        self._modules = objects.modules()
        self._seen = set(self._modules.values())
        self._files = {name: self._file_of(namespace) for name, namespace in self._modules.items()}
        self._users_files: list[str] = []
        self._watched: list[_Watched] = []
        self._growing: list[_Watched] = []
        self._steps: Iterator[bool] = iter(())

    @property
    def readable(self) -> bool:
        return bool(self._modules)

    def search_own(self, variables: Sequence[Variable], seconds: float) -> None:
        """Follow the variables of the user's own code, for at most `seconds`."""
        own = [name for name, file in self._files.items() if name == "__main__" or _is_users_file(file)]
        own_variables = [one for one in variables if is_users(one.frame)]
        self._users_files = [*(one.frame.file for one in own_variables), *(self._files[name] for name in own)]
        others = [name for name in reversed(self._modules) if name not in own]  # The latest imports first.
        self._steps = chain(
            self._follow(chain(self._globals(own), self._locals(own_variables)), is_users_own=True),
            [True],
            self._follow(self._locals(variables)),
            self._follow(self._globals(others)),
        )
        self.search_on(seconds)

    def search_on(self, seconds: float) -> None:
        """Go on for at most `seconds`, to the variables of libraries."""
        give_up = time.monotonic() + seconds
        for ends_a_stage in self._steps:
            if ends_a_stage or time.monotonic() > give_up:
                return

    def count(self) -> None:
        """Read every container's length again. One that has shrunk or gone is dropped."""
        self._watched = list(filter(self._count, self._watched))
        self._growing = [one for one in self._watched if one.lengths[-1][1] > one.lengths[0][1]][
            :_MOST_GROWING
        ]
        note_progress()

    def count_growing(self) -> None:
        """Only those that have grown, which is cheap enough to do often."""
        self._growing = list(filter(self._count, self._growing))

    def growing(self) -> list[Found]:
        """The containers that grew, those that gained most bytes first."""
        by_name: dict[tuple[Root, str], list[_Watched]] = defaultdict(list)
        for watched in filter(_rises, self._watched):
            by_name[watched.place.root, watched.place.name].append(watched)
        found = [self._describe(alike) for alike in by_name.values() if _have_grown(alike)]
        return sorted(found, key=lambda one: _gain(one.container), reverse=True)[:_MOST_REPORTED]

    def _count(self, watched: _Watched) -> bool:
        """Return whether the container is still there, and has not shrunk. If not, it is left with no lengths."""
        length = self._objects.length(watched.address, watched.kind)
        if watched.lengths and length is not None and length >= watched.lengths[-1][1]:
            watched.lengths.append((time.time(), length))
        else:
            watched.lengths.clear()
        return bool(watched.lengths)

    def _file_of(self, namespace: int) -> str:
        return self._objects.string(self._objects.lookup(namespace, "__file__"))

    def _globals(self, modules: Iterable[str]) -> Iterator[tuple[int, _Place]]:
        for module in modules:
            root = Root("global", module, self._files[module])
            for key, value in self._objects.entries(self._modules[module]):
                if value not in self._seen and (name := self._objects.name(key)) and name not in _PLUMBING:
                    yield value, _Place(root, name)

    def _locals(self, variables: Sequence[Variable]) -> Iterator[tuple[int, _Place]]:
        for one in variables:
            yield one.address, _Place(Root("local", one.frame.function, one.frame.file), one.name)

    def _follow(self, roots: Iterable[tuple[int, _Place]], is_users_own: bool = False) -> Iterator[bool]:
        """Breadth first, so that each container is found under its shortest name. Yields False now and then."""
        pending = deque(roots)
        for number in range(_MOST_OBJECTS + len(pending)):
            if not pending:
                return
            if number % _CHECK_EVERY == 0:
                note_progress()
                yield False
            address, place = pending.popleft()
            if address in self._seen:
                continue
            self._seen.add(address)
            kind = self._objects.type_of(address)
            if kind is None or kind.form in _LEAVES or (kind.form == "type" and not is_users_own):
                continue
            if kind.form in _GROWABLE and (length := self._objects.length(address, kind)) is not None:
                self._watched.append(_Watched(address, kind, place, [(time.time(), length)]))
                if not length:  # Each of a model's layers has a dozen empty dicts.
                    continue
            if place.depth < _DEEPEST:
                pending += (part for part in self._parts(address, kind, place) if part[0] not in self._seen)

    def _parts(self, address: int, kind: PyType, place: _Place) -> Iterator[tuple[int, _Place]]:
        objects, inner = self._objects, place._replace(depth=place.depth + 1, cached=False, most=None)
        if kind.form == "cell":
            yield objects.cell_value(address), inner
        elif kind.form == "function":
            # A variable of a closure has a name of its own in the source.
            yield from ((value, inner._replace(name=name)) for name, value in objects.closure(address, kind))
            default = inner._replace(name=f"{place.name}.__defaults__{_ITEM}")
            yield from ((value, default) for value in objects.defaults(address, kind))
        elif kind.form == "lru-cache":
            cache, most = objects.lru_cache(address)
            yield cache, inner._replace(cached=True, most=most)
        elif kind.form == "type":
            if place.depth == 0 and (found := objects.class_at(address)):
                pairs = ((objects.name(key), value) for key, value in objects.entries(found.namespace))
                yield from _attributes(pairs, inner._replace(holder=found))
        else:
            yield from _attributes(objects.attributes(address, kind), inner._replace(holder=kind))
            if items := objects.items(address, kind, _SAMPLED):
                times = place.times * max(1.0, (objects.length(address, kind) or 0) / len(items))
                item = inner._replace(name=place.name + _ITEM, times=times)
                yield from ((value, item) for value in items)

    def _describe(self, alike: list[_Watched]) -> Found:
        """Containers with one name, such as the lists in one dict, are told of as one."""
        fastest = max(alike, key=_items_per_second)
        address, kind, place, _ = fastest
        gained = fastest.lengths[-1][1] - fastest.lengths[0][1]
        items = self._objects.items(address, kind, min(_WEIGHED, max(_FEWEST_WEIGHED, gained + 1)))
        weight = Scales(self._objects, self._seen).mean_weight(items)
        types = Counter(one.name.rpartition(".")[2] for one in map(self._objects.type_of, items) if one)
        per_second = sum(_items_per_second(one) * one.place.times for one in alike)
        times = per_second / _items_per_second(fastest)
        counts = (
            (round(at, 3), round(times * (length - fastest.lengths[0][1]))) for at, length in fastest.lengths
        )
        container = Container(
            pid=self._pid,
            name=place.name,
            scope=place.root.scope,
            owner=place.root.owner,
            kind=kind.name.rpartition(".")[2],
            length=round(sum(one.lengths[-1][1] * one.place.times for one in alike)),
            items_per_second=round(per_second, 3),
            gained=thinned([Point(at, items, items) for at, items in counts], _POINTS),
            most=self._objects.maxlen(address) if kind.form == "deque" else place.most,
            cached=place.cached,
            item_type=types.most_common(1)[0][0] if types and not place.cached else None,
            host_bytes=1 if kind.form == "bytes" else round(weight.host_bytes),
            gpu_bytes=round(weight.gpu_bytes),
            opaque=weight.opaque,
            keeps_graphs=weight.keeps_graphs,
            file=place.root.file or None,
        )
        return Found(container, self._files_near(place))

    def _files_near(self, place: _Place) -> list[str]:
        files = [place.root.file, *self._users_files]
        if place.holder and place.holder.namespace:
            module = self._objects.string(self._objects.lookup(place.holder.namespace, "__module__"))
            files.insert(0, self._files.get(module, ""))
        return list(dict.fromkeys(filter(None, files)))[:_MOST_FILES]


def _attributes(pairs: Iterable[tuple[str, int]], place: _Place) -> Iterator[tuple[int, _Place]]:
    for name, value in pairs:
        if name and value and name not in _PLUMBING:
            yield value, place._replace(name=f"{place.name}.{name}")


def _is_users_file(file: str) -> bool:
    return file.endswith(".py") and is_users(Frame("", file))


def _rises(watched: _Watched) -> int:
    return sum(after[1] > before[1] for before, after in pairwise(watched.lengths))


def _have_grown(alike: list[_Watched]) -> bool:
    """Whether the containers grew more than once between them, or at any of a few counts."""
    return sum(map(_rises, alike)) > 1 or len(alike[0].lengths) <= _FEW_COUNTS


def _items_per_second(watched: _Watched) -> float:
    (began, first), (ended, last) = watched.lengths[0], watched.lengths[-1]
    return (last - first) / (ended - began)


def _gain(container: Container) -> tuple[bool, float]:
    return container.keeps_graphs, container.items_per_second * (container.host_bytes + container.gpu_bytes)
