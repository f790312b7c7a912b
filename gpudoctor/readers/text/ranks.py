"""Work out global ranks from the local ranks, task numbers, pids and file names that logs give instead."""

import re
from collections import defaultdict
from functools import lru_cache
from pathlib import PurePath

from msgspec.structs import replace

from gpudoctor.readers.text.prefixes import Speaker

_RANK_IN_NAME = re.compile(
    r"(?<![a-z])(?<!node[ _-])(local[ _-]?)?rank[ _.=-]?(\d{1,6})(?!\d)", re.IGNORECASE
)
_PID_IN_NAME = re.compile(r"pid[_.-]?(\d{1,7})(?!\d)|^(\d{1,7})\.(?:py-?spy|pystack|gdb|lldb|stack)")
_ELASTIC_TREE = re.compile(r"attempt_\d+/(\d{1,3})/[^/]+$")

_USUAL_WIDTHS = (2, 4, 8)  # Ranks on a node. Nodes that run 3, 5, 6 or 7 are rare.
_ASSUMED_WIDTH = "that a node runs 2, 4 or 8 ranks, or as many as the log shows"
_ASSUMED_ONE_NODE = "that the job ran on one node"

_Node = tuple[str, int | str | None]


@lru_cache(maxsize=8192)
def speaker_of_file(file: str) -> Speaker:
    """Whose file this is, if its name or its folder's name says so."""
    path = PurePath(file)
    speaker = Speaker(file)
    if found := _PID_IN_NAME.search(path.name):
        speaker = replace(speaker, pid=int(found[1] or found[2]))
    if found := _ELASTIC_TREE.search(file):
        return replace(speaker, local_rank=int(found[1]))
    if found := _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name):
        return replace(speaker, **{"local_rank" if found[1] else "rank": int(found[2])})
    return speaker


def rank_numbers(text: str) -> list[int]:
    """The ranks in a list such as `0, 2-5 and 7`."""
    ranks: set[int] = set()
    for first, last in re.findall(r"(\d{1,6})(?: ?(?:-|\u2013|\.\.) ?(\d{1,6}))?", text)[:256]:
        ranks.update(range(int(first), min(int(last or first), int(first) + 4096) + 1))
    return sorted(ranks)


class RankBook:
    """Answers only where the logs leave one possibility: a wrong number would accuse an innocent rank.

    Teach it everything before asking it anything.
    """

    def __init__(self) -> None:
        self.world_size: int | None = None
        self.several_nodes = False
        self.tasks_are_nodes = False
        self._by_pid: dict[int, set[Speaker]] = defaultdict(set)
        self._offsets: dict[_Node, set[int]] = defaultdict(set)  # The global rank of each local rank 0.
        self._ranks: dict[_Node, set[int]] = defaultdict(set)
        self._widths: dict[_Node, int] = defaultdict(int)
        self._file_ranks: dict[str, set[int]] = defaultdict(set)
        self._host_ranks: dict[str | None, set[int]] = defaultdict(set)
        self._gpu_users: dict[int, set[Speaker]] = defaultdict(set)
        self._deduced: dict[_Node, int | None] = {}
        self._assumptions: dict[_Node, str] = {}  # Behind the offsets that no line states.

    def learn(self, speaker: Speaker) -> None:
        speaker = _with_file_name(speaker, "local_rank")
        rank, local_rank, node = speaker.rank, speaker.local_rank, _node(speaker)
        if speaker.pid is not None and (rank, local_rank, speaker.task) != (None, None, None):
            self._by_pid[speaker.pid].add(speaker)
        if speaker.task is not None and (local_rank is not None or rank not in (None, speaker.task)):
            self.tasks_are_nodes = True
        if local_rank is not None:
            self.learn_width(speaker, local_rank + 1)
        if rank is not None:
            self._ranks[node].add(rank)
            if speaker.host:
                self._host_ranks[_short(speaker.host)].add(rank)
            self._file_ranks[_source(speaker)].add(rank)
            if local_rank is not None and rank >= local_rank:
                self._offsets[node].add(rank - local_rank)

    def learn_width(self, speaker: Speaker, ranks: int) -> None:
        """The speaker's node runs at least this many ranks."""
        self._widths[_node(speaker)] = max(self._widths[_node(speaker)], ranks)

    def learn_gpu(self, speaker: Speaker, bus_id: int) -> None:
        """The speaker uses the GPU with this PCI address, which is a number as NCCL prints it."""
        self._gpu_users[bus_id].add(speaker)

    def only_rank_at(self, host: str | None, bus_id: int | None) -> int | None:
        """The rank that a line about a GPU or a host must mean, because no other rank runs there."""
        hosts = self._host_ranks
        if host is None and len(hosts) == 1 and len(next(iter(hosts.values()))) == self.world_size:
            host = next(iter(hosts))
        if host is None:
            return None
        if bus_id is not None and self._gpu_users:
            users = self._gpu_users.get(bus_id, ())
            ranks = {one.rank for one in users if _short(one.host) == _short(host)}
        else:
            ranks = {*hosts.get(_short(host), ())} if len(hosts) == self.world_size else set()
        return ranks.pop() if len(ranks) == 1 else None

    def resolve(self, speaker: Speaker) -> int | None:
        if speaker.rank is not None:
            return speaker.rank
        same_process = self._same_process(speaker)
        ranks = {one.rank for one in same_process} - {None}
        if not ranks:
            ranks = {self._deduce(one) for one in same_process} - {None}
        return ranks.pop() if len(ranks) == 1 else None

    def assumption_behind(self, speaker: Speaker) -> str | None:
        """What `resolve` had to take for granted to turn this speaker's local rank into a global one."""
        if speaker.rank is not None or self.resolve(speaker) is None:
            return None
        same_process = self._same_process(speaker)
        if any(one.rank is not None for one in same_process):
            return None
        for one in same_process:
            has_local_rank = _with_file_name(one, "local_rank").local_rank is not None
            if has_local_rank and _node(one) in self._assumptions:
                return self._assumptions[_node(one)]
        return None

    def ranks_of_node(self, agent: Speaker) -> range:
        """The ranks of one torchrun, all of whose output goes where its own does."""
        offset = self._offset(agent)
        return range(0) if offset is None else range(offset, offset + self._widths[_node(agent)])

    def _same_process(self, speaker: Speaker) -> list[Speaker]:
        """The speaker, and the other ways in which the logs name its process."""
        speaker = _with_file_name(speaker, "pid")
        same_pid = self._by_pid.get(speaker.pid or 0, ())
        return [speaker, *(other for other in same_pid if _may_be_one_process(other, speaker))]

    def _deduce(self, speaker: Speaker) -> int | None:
        speaker = _with_file_name(speaker, "local_rank")
        if speaker.local_rank is not None:
            offset = self._offset(speaker)
            return None if offset is None else offset + speaker.local_rank
        if speaker.task is not None and not self.tasks_are_nodes:
            return speaker.task
        named = speaker_of_file(_source(speaker)).rank
        return named if self._file_ranks[_source(speaker)] <= {named} else None

    def _offset(self, speaker: Speaker) -> int | None:
        node = _node(speaker)
        if node not in self._deduced:
            self._deduced[node] = self._deduce_offset(node, later_task=bool(speaker.task))
        return self._deduced[node]

    def _deduce_offset(self, node: _Node, later_task: bool) -> int | None:
        nodes = set(self._widths) | set(self._ranks)
        places = {place for _, place in nodes} - {None}
        offsets = self._offsets.get(node)
        if not offsets and len(places) <= 1 and not self.several_nodes:
            offsets = set().union(*self._offsets.values())
        if offsets:
            return min(offsets) if len(offsets) == 1 else None
        width = max(self._widths.values(), default=1)
        ranks = self._ranks.get(node) or (set().union(*self._ranks.values()) if len(places) <= 1 else set())
        if ranks:
            self._assumptions[node] = _ASSUMED_WIDTH
            return self._start_of_node(ranks, width)
        too_big_for_a_node = (self.world_size or 0) > max(width, *_USUAL_WIDTHS)
        if self.several_nodes or len(places) > 1 or later_task or too_big_for_a_node:
            return None
        self._assumptions[node] = _ASSUMED_ONE_NODE
        return 0

    def _start_of_node(self, ranks: set[int], least_width: int) -> int | None:
        """The first rank of the node that runs `ranks`, if every likely width of a node gives the same one."""
        low, high = min(ranks), max(ranks)
        likely = [width for width in (least_width, *_USUAL_WIDTHS) if width >= least_width]
        fitting = [width for width in likely if low // width == high // width]
        starts = {low // width * width for width in fitting}
        if len(starts) != 1:
            return None
        on_a_later_node = low >= fitting[0]
        if on_a_later_node or high < least_width or not self.several_nodes:
            return starts.pop()
        return None


def _with_file_name(speaker: Speaker, field: str) -> Speaker:
    value = getattr(speaker_of_file(_source(speaker)), field)
    unknown = value is not None and getattr(speaker, field) is None
    return replace(speaker, **{field: value}) if unknown else speaker


def _source(speaker: Speaker) -> str:
    return speaker.section or speaker.file


def _node(speaker: Speaker) -> _Node:
    source = _source(speaker)
    # torchrun's log tree has one folder for each node and attempt.
    source = source.rsplit("/", 2)[0] if _ELASTIC_TREE.search(source) else source
    return source, _short(speaker.host) if speaker.task is None else speaker.task


def _short(host: str | None) -> str | None:
    return host.partition(".")[0] if host and not host[0].isdigit() else host


def _may_be_one_process(one: Speaker, other: Speaker) -> bool:
    """Whether two speakers with one pid agree in all else that both state."""
    hosts = {_short(speaker.host) for speaker in (one, other) if speaker.host}
    tasks = {one.task, other.task} - {None}
    local_ranks = {one.local_rank, other.local_rank} - {None}
    return max(len(hosts), len(tasks), len(local_ranks)) <= 1
