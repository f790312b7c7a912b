"""Why a job that runs will run out of memory."""

from gpudoctor.causes.entry import Cause
from gpudoctor.causes.node import END_ORPHANS
from gpudoctor.causes.remedy import Remedy
from gpudoctor.model.facts import Facts

CAUSES = (
    Cause(
        code="memory-leak",
        kind="memory",
        title="The job keeps more memory all the time",
        explanation=(
            "Something holds on to a part of each step: usually a list or a dict that is never emptied. A tensor "
            "that still has its grad_fn also keeps every activation that has not been through backward. A restart "
            "only buys the same time again."
        ),
        remedies=("Find what keeps the memory: run the job under `memray run --native`.",),
        remedies_if=(
            Remedy(
                condition="a container holds tensors with their graphs",
                needs=Facts(keeps="graphs"),
                text="Keep `loss.item()` or `x.detach().cpu()` in `{container}`, not the tensor itself. Evaluate "
                "under `torch.no_grad()`.",
            ),
            Remedy(
                condition="a function's cache holds the memory",
                needs=Facts(keeps="cached-calls"),
                text="Give the cache of `{container}` a `maxsize` that fits, or call its `cache_clear()`.",
            ),
            Remedy(
                condition="a container holds tensors on the GPU",
                needs=Facts(keeps="items", pool="gpu"),
                text="Keep only what you need in `{container}`, such as `x.item()` or `x.cpu()`, or empty it now "
                "and then.",
            ),
            Remedy(
                condition="a container holds tensors in /dev/shm",
                needs=Facts(keeps="items", pool="shm"),
                text="A batch from a DataLoader's worker stays in /dev/shm for as long as any part of it is kept. "
                "Put a `.clone()` of what you need in `{container}`, or empty it.",
            ),
            Remedy(
                condition="a container in the DataLoader's workers holds the memory",
                needs=Facts(keeps="items", in_workers=True),
                text="Each worker has a `{container}` of its own. Give it a bound, or cache on disk instead.",
            ),
            Remedy(
                condition="any other container holds the memory",
                needs=Facts(keeps="items"),
                text="Empty `{container}` once its items are used, write them to disk, or give it a bound, as with "
                "`deque(maxlen=N)`.",
            ),
            Remedy(
                condition="tensors on the GPU grow and no container does",
                needs=Facts(keeps="loose-tensors"),
                text="Look for `total += loss` without `.item()`, a tensor that `torch.cat` extends at each step, "
                "and a hidden state that is never detached. `torch.cuda.memory._record_memory_history()` shows "
                "the line that made each tensor.",
            ),
            Remedy(
                condition="the GPU's memory grows outside torch's allocator",
                needs=Facts(keeps="native", pool="gpu"),
                text="Look for process groups, CUDA graphs or streams that are made again and again, and for an "
                "extension that calls cudaMalloc itself.",
            ),
            Remedy(
                condition="files in /dev/shm grow and no container does",
                needs=Facts(keeps="native", pool="shm"),
                text="Look for a queue of tensors that nobody reads, and for SharedMemory that is never closed and "
                "unlinked.",
            ),
            Remedy(
                condition="what grows is freed memory that malloc keeps",
                needs=Facts(keeps="gaps"),
                text="Your code frees this memory, but malloc cannot use the gaps again. Start the job with "
                "MALLOC_MMAP_THRESHOLD_=131072, or with jemalloc in LD_PRELOAD.",
            ),
            Remedy(
                condition="the host's memory grows and no container does",
                needs=Facts(keeps="native", pool="host"),
                text="Look for `total += loss` without `.item()`, reference cycles, and files or decoders that are "
                "never closed. If sizes vary from step to step, try MALLOC_MMAP_THRESHOLD_=131072. "
                "`memray run --native` shows the line that allocates.",
            ),
        ),
    ),
    Cause(
        code="worker-copies",
        kind="memory",
        title="Forked workers copy their parent's objects",
        explanation=(
            "A DataLoader's workers share their rank's memory until they write to it. Python writes to an object "
            "whenever it uses one, to count references, so each worker ends up with its own copy of a dataset's "
            "lists, dicts and strings. RSS does not show this. It stops once all is copied, and begins again with "
            "each new set of workers."
        ),
        remedies=(
            "Keep the dataset's index in a NumPy array, a tensor or an Arrow table instead of a list or a dict of "
            "Python objects. Until then, fewer workers lower the ceiling.",
        ),
    ),
    Cause(
        code="fragmentation",
        kind="memory",
        title="The GPU's free memory is in pieces",
        explanation=(
            "torch cannot give back a block of its cache while any tensor lies in it. When sizes vary, much of the "
            "card ends up as gaps between tensors, and a large tensor fits in none of them."
        ),
        remedies=(
            "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and pad batches to a few fixed sizes.",
        ),
    ),
    Cause(
        code="crowded-out",
        kind="memory",
        title="Others have the memory that the job needs",
        explanation=(
            "A GPU, a cgroup or /dev/shm is nearly full, and much of it belongs to processes outside the job, or "
            "to files that they left."
        ),
        remedies=("Move the job or the others, so that each has room.",),
        remedies_if=(
            Remedy(
                condition="an orphan of an earlier job holds the GPU",
                needs=Facts(holder_is_orphan=True),
                text=END_ORPHANS,
            ),
            Remedy(
                condition="a live process holds the GPU",
                needs=Facts(pool="gpu"),
                text="Give the job a GPU of its own with CUDA_VISIBLE_DEVICES, or ask the owner of {process} to move "
                "it. `gpudoctor fds` says whose it is.",
            ),
            Remedy(
                condition="files that the job does not use fill /dev/shm",
                needs=Facts(pool="shm"),
                text="See whose files they are with `ls -lSh /dev/shm`, or enlarge /dev/shm.",
            ),
        ),
    ),
    Cause(
        code="tight-fit",
        kind="memory",
        title="The job fits, but only just",
        explanation=(
            "Its memory is steady and close to a limit. One longer batch, an evaluation or a checkpoint may be "
            "enough to end it."
        ),
        remedies=(
            "Use fewer DataLoader workers, a lower prefetch_factor or smaller caches, or a larger node.",
        ),
        remedies_if=(
            Remedy(
                condition="the limit is a GPU's",
                needs=Facts(pool="gpu"),
                text="Leave more room: lower the batch size or the longest sequence, checkpoint activations, or "
                "shard the model further. In an inference server, lower the share that it takes at its start.",
            ),
            Remedy(
                condition="the limit is that of /dev/shm",
                needs=Facts(pool="shm"),
                text="Enlarge /dev/shm (`--shm-size` in Docker, an emptyDir with `medium: Memory` in Kubernetes), or "
                "lower num_workers and prefetch_factor.",
            ),
            Remedy(
                condition="the limit is a cgroup's",
                needs=Facts(pool="host", limited_by_cgroup=True),
                text="Ask for more memory (--mem, the pod's limit), or use fewer DataLoader workers and smaller "
                "caches.",
            ),
        ),
    ),
)
