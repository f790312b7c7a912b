"""The shape of a framework's file. Every field is optional; docs/frameworks.md has an example."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from gpudoctor.causes.entry import FrameSign
from gpudoctor.causes.remedy import Remedy
from gpudoctor.model.process import Role

ThreadMeaning = Literal[
    "group",  # The process has joined a process group.
    "actor-cluster",  # The process is a driver or a worker that has connected to its cluster.
    "gpu",  # The process has a context on a GPU.
    "transport",  # Its reads and writes are data that moves between ranks.
    "collective",  # It waits with a timeout inside a collective, and without one when idle.
    "messaging",  # It serves the sockets of a messaging library, whose callers wait on an eventfd.
    "backward",  # It wakes at every training step.
]
FrameMeaning = Literal[
    "training",  # The thread runs the model, its optimizer or its DataLoader.
    "task",  # It runs what others hand it, as a pool's worker or an actor does.
    "intake",  # A server's engine asks for requests here.
    "engine-step",  # An engine or its worker is here only with work in hand.
    "results",  # It passes on the results of steps or tasks, and does nothing else.
    "launcher",
    "spawned-rank",  # It is a rank, though its stack runs on into its launcher's.
    "child-entry",  # A forked child's own stack begins here.
]
# A part of an inference server; any other part of a program; a process that belongs to no job yet; one that logs.
TitleMeaning = Literal["engine", "part", "spare", "monitor"]
# A process that maps it may be a job; is joined to others by a connection to the first; may be an actor.
LibraryMeaning = Literal["job", "coordinated", "actors"]


class Precedence(IntEnum):
    """Whose numbers count when a process has several launchers' variables. Launchers nest: innermost first."""

    TRAINER = 1  # Read by the training framework itself.
    LAUNCHER = 2  # Set by a launcher that may run under MPI or a scheduler.
    MPI = 3
    SCHEDULER = 4
    LAST_RESORT = 5


class RankVariables(Struct, frozen=True, kw_only=True):
    """The names of the environment variables that number a rank. Without `rank`, `local_rank` must be set."""

    rank: str = ""
    local_rank: str = ""
    world_size: str = ""
    local_size: str = ""
    node_rank: str = ""
    precedence: Precedence = Precedence.LAUNCHER
    set_for_shells: bool = False  # A shell is given them too, so one task alone is no rank.


class RankTitle(Struct, frozen=True):
    """A title such as `VLLM::Worker_PP0_TP1`, which ends in the rank's place in each kind of parallelism."""

    program: str  # A regular expression for what stands before `::`.
    part: str


class Frames(Struct, frozen=True):
    """Any of `functions` (all, if empty) in a file that `path` matches."""

    path: str  # A regular expression, searched for in the frame's file name.
    functions: str = ""  # Bare names, separated by spaces.


class Worker(Struct, frozen=True, kw_only=True):
    """A kind of process that works for a rank. `reap` ends it once its creator is proven gone."""

    role: Role
    names: tuple[str, ...] = ()  # Kernel names.
    programs: tuple[str, ...] = ()  # Parts of the path of the script that it runs.
    loop: Frames  # Its main loop, however a stack dump shortens the path.
    proof: tuple[Frames, ...]  # `reap` goes by its stacks only if they show all of these.


class KeptLocals(Struct, frozen=True):
    """The only variables that are kept from the frames of one file. Others may hold tokens or training text."""

    path: str  # A part of the file's path.
    numbers: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    options: tuple[str, ...] = ()  # Of these, only that they are not None.
    kept_as: dict[str, str] = {}  # Another name, for one that a second file uses for something else.


class FinishLine(Struct, frozen=True):
    """A line that says that all of the job's work is done."""

    words: str  # In lower case. Every such line holds them.
    pattern: str = ""  # A regular expression, where the words alone are not enough.
    skimmed: bool = False  # Look for it in the middle of a long log too. Only for words that are rare.


class Framework(Struct, frozen=True, kw_only=True):
    # Environment variables. No others are kept, since an environment holds credentials.
    rank_variables: tuple[RankVariables, ...] = ()
    launch_variables: tuple[str, ...] = ()  # They tell launches apart, and agree on all nodes of one.
    weak_launch_variables: tuple[str, ...] = ()  # The same, but only where no master's port is set.
    other_variables: tuple[str, ...] = ()  # Those that a rule of its own reads.

    # Processes. The kernel cuts a name to 15 bytes. A title is a regular expression for a command's start.
    launcher_names: tuple[str, ...] = ()
    launcher_modules: tuple[str, ...] = ()  # Regular expressions for what follows `python -m`.
    module_labels: dict[str, str] = {}  # What to call a job that runs `python -m` with one of these.
    rank_titles: tuple[RankTitle, ...] = ()
    titles: dict[TitleMeaning, tuple[str, ...]] = {}
    part_commands: tuple[str, ...] = ()  # Text in the command of a process that a program has split off.
    monitor_programs: tuple[str, ...] = ()  # Parts of the paths of scripts that only watch or log.
    actor_hosts: tuple[str, ...] = ()  # Names of launchers whose workers run calls for a driver.
    actor_services: tuple[str, ...] = ()  # Names of such a cluster's other programs.
    workers: tuple[Worker, ...] = ()
    libraries: dict[LibraryMeaning, tuple[str, ...]] = {}  # Parts of paths.

    # Threads.
    threads: dict[ThreadMeaning, tuple[str, ...]] = {}  # How their names begin.
    helper_threads: tuple[str, ...] = ()  # Regular expressions for the `file:function` that each one runs.

    # Stacks.
    packages: tuple[str, ...] = ()  # Top-level packages, whose code is not the user's.
    source_paths: tuple[str, ...] = ()  # Regular expressions for its files, where it runs from a checkout.
    generated_paths: tuple[str, ...] = ()  # The same, for code that it writes anew for each rank.
    waits: dict[str, tuple[FrameSign, ...]] = {}  # By the code of the cause that they signal.
    remedies: dict[str, tuple[Remedy, ...]] = {}  # By the code of a wait. They come before the cause's own.
    activities: dict[str, tuple[Frames, ...]] = {}  # Work that takes long, by its word: "evaluating".
    # The parts of a step that its own training loop runs. Of several on one stack, the first listed counts.
    phases: dict[str, tuple[Frames, ...]] = {}
    operations: dict[str, str] = {}  # Functions that block, and the operation that each sends first.
    frames: dict[FrameMeaning, tuple[Frames, ...]] = {}
    kept_locals: tuple[KeptLocals, ...] = ()
    number_variables: tuple[str, ...] = ()  # Kept from any other file, as whole numbers only.
    step_variables: tuple[str, ...] = ()  # The same, and a change in one is a step of training.
    batch_variables: tuple[str, ...] = ()  # Those among `kept_locals` that count batches or samples.

    # Output. Prefixes and `gpu_lines` see a line as it is; the others see it in lower case.
    log_prefixes: tuple[str, ...] = ()  # With the groups: rank, local_rank, task, pid, host, level.
    progress_lines: tuple[str, ...] = ()  # Regular expressions for lines that measure work and count none.
    counter_words: tuple[str, ...] = ()  # The number after one rises while a job works.
    finish_lines: tuple[FinishLine, ...] = ()
    launcher_banners: tuple[str, ...] = ()  # How lines begin that show that this launcher starts the ranks.
    result_lines: tuple[str, ...] = ()  # How lines begin that show that some work was done.
    ignored_lines: tuple[str, ...] = ()  # How lines begin that say nothing about the work.
    output_marks: tuple[str, ...] = ()  # How lines begin that it writes into the job's output for itself.
    gpu_lines: tuple[str, ...] = ()  # Regular expressions for lines that show that the job uses a GPU.
