"""What a look at a job's memory records. Sizes are in bytes."""

from typing import Literal

from msgspec import Struct

from gpudoctor.model.curves import Curve

PoolKind = Literal["gpu", "host", "shm"]
# `curves` costs next to nothing, and `glance` reads them more often.
# `holders` also walks page tables and Python's objects.
MemoryLook = Literal["curves", "glance", "holders"]
OomLimit = Literal["job", "machine"]
Scope = Literal["local", "global"]

ALLOCATOR = "torch's allocator"  # The kind of a gap that hides a GPU's tensors.


class Allocator(Struct, kw_only=True, omit_defaults=True):
    """The counters of torch's caching allocator for one GPU, as `torch.cuda.memory_stats()` has them."""

    tensors: Curve = []  # allocated_bytes
    peak: Curve = []  # The most that `tensors` has been, since the job began or last reset it.
    reserved: Curve = []  # Tensors and cache.
    split: Curve = []  # inactive_split_bytes: free, but in blocks that also hold a tensor.
    retries: int = 0  # How often it had to empty its cache to go on.
    failures: int = 0  # How often it raised OutOfMemoryError.
    troubled: bool = False  # One of those two counts rose during the look.


class Share(Struct, kw_only=True, omit_defaults=True):
    """What one of the job's processes has of a pool."""

    pid: int
    age: float | None = None  # Of the process, when the look ended.
    # On the host, its anonymous pages, swapped or not. In /dev/shm, the files that it maps or has open.
    # On a GPU, NVML's figure for it.
    held: Curve = []
    allocator: Allocator | None = None
    loading: str | None = (
        None  # A function that loads or builds something, if one call of it lasted the look.
    )

    # Only on the host.
    peak: Curve = []  # The most that it has ever had resident.
    mapped: Curve = []  # Its writable private mappings, touched or not.
    shared: Curve = []  # The part of `held` that is put down to the relatives that it shares pages with.
    kept: Curve = []  # The part of `held` that it has freed, and that malloc keeps for it.
    in_use: Curve = []  # The rest of `held`. Both are empty where malloc could not be read.


class Stranger(Struct, kw_only=True, omit_defaults=True):
    """A process outside the job that has much of a pool."""

    pid: int
    name: str | None = None
    held: int
    orphan: bool = False


class Pool(Struct, kw_only=True, omit_defaults=True):
    """Memory that can run out: a GPU's, the host's, or /dev/shm."""

    kind: PoolKind
    gpu: int | None = None  # As nvidia-smi counts. Without NVML, as the job does.
    cgroup: str | None = None  # Whose limit the host's pool has. None: it is the whole machine's.
    limit: int | None = None
    used: Curve = []  # By anybody. On the host, page cache counts as free.
    shares: list[Share] = []
    strangers: list[Stranger] = []  # Largest first.
    shmem: int = 0  # The part of the host's `used` that is in /dev/shm and its like.
    swap: int = 0  # How much the job may still swap out once it has reached the host's limit.


class Bound(Struct, kw_only=True, omit_defaults=True):
    """A line that tests a container's length, or takes items out of it."""

    file: str
    line: int
    source: str
    most: int | None = None  # The length that it tests for, where the program has that as a number.


class Container(Struct, kw_only=True, omit_defaults=True):
    """A Python container that grew during the look. Nothing of its contents is kept but types and sizes."""

    pid: int
    name: str  # Such as `outputs`, `self.history[...]` or `CACHE`.
    scope: Scope
    owner: str  # The function or the module that has the name's first word.
    kind: str  # Such as `list`.
    length: int
    items_per_second: float
    gained: Curve = []  # How many items it had gained at each count.
    most: int | None = None  # Its `maxlen`, or the `maxsize` of its lru_cache.
    cached: bool = False  # It is the cache of a function under functools.lru_cache.
    item_type: str | None = None
    host_bytes: int = 0  # What each of the newest items holds, as far as it could be followed.
    gpu_bytes: int = 0
    opaque: bool = False  # The items also hold native objects, whose size we cannot tell.
    keeps_graphs: bool = False  # The items hold tensors that have a grad_fn.
    file: str | None = None
    line: int | None = None  # One that adds to it.
    source: str | None = None
    bound: Bound | None = None


class OomKill(Struct, kw_only=True, omit_defaults=True):
    """The kernel killed a process for memory as the job ended."""

    limit: OomLimit | None = None  # Which ran out.
    pid: int | None = None  # Of the victim, where the kernel's log names one of the job's.
    seen: str  # How we know.


class NodeMemory(Struct, kw_only=True, omit_defaults=True):
    pools: list[Pool] = []
    containers: list[Container] = []
    searched: list[int] = []  # The pids in whose objects we looked for containers.
    kill: OomKill | None = None
