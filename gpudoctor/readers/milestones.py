"""What a log's ordinary lines tell: how the work is going, and who takes part."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpudoctor.readers.prefixes import Line, Speaker

Kind = Literal["progress", "finish", "alarm", "relief", "start", "other"]

_ALARM = re.compile(
    r"\b(?:h[au]ng(?:s|ing)?|stuck|stall(?:ed|s)?|fr[eo]e?z(?:es?|en)|nothing|no (?:new|more|further|output"
    r"|progress)"
    r"|never|dead(?:lock)?|died?|crash\w*|kill\w*|abort\w*|fail(?:ed|ure|s)|fatal|waiting|silen\w+|stops"
    r"|timed out|ended by|closed by|broken pipe|disconnected)\b"
    r"|\berror\b(?![ =:_]*(?:rate|[\d.]+))|\^c"
)
_RELIEF = re.compile(
    r"lock \d+ acquired|nfs: server \S+ ok|completed store-based barrier|network error resolved"
    r"|connection restored to"
)
_PROGRESS = re.compile(
    r"(?<![a-z])(?<!max_)(?<!global )(?:step|iter|iteration|it|epoch|update|batch|episode"
    r"|round)[ =:#\[(\"']{0,4}\d"
    r"|(?:loss|\bacc(?:uracy)?|ppl|perplexity|reward|mse)[\"']?[ =:]+\d|\d+/\d+ \[\d|\d ?(?:it/s|s/it)"
    r"|[1-9][\d.,]* ?(?:tok\w*|samples|img|images)/s"
    r"|\(token/s\): [1-9]|\"post [^\"]{1,200}\" 200|[a-z]:? \[?\d+ ?/ ?\d+\b"
)
_START = re.compile(r"\W*(?:saving|writing|compiling|building|loading|initiali[sz]ing|connecting|entering)\b")
_PREPARATION = re.compile(
    r"^\W*(?:\w+ )?saved|loading|download|fetching|resum|restor|nccl|rank \d+ ?/|attempt|retr|world"
)
_FINISH = re.compile(
    r"(?:train(?:ing)?|tuning|inference)(?: has| is| was)?(?: successfully)? (?:complete"
    r"|finish|done|succeeded)"
    r"|(?:finished|completed|done|end of) (?:training|fine-?tuning)|train_runtime|(?:finished"
    r"|completed) successfully|job succeeded|trainer\.fit` stopped"
    r"|state[:=] ?completed|^\d+(?:_\d+)?[ |].*\bcompleted[ |]+0:0"
    r"|exiting program (?:after [\d.]+ minutes|at iteration)"
)
_FAINT_FINISH = re.compile(
    r"^\W*(?:all )?(?:done|finished|completed?)\b|(?:final|best) (?:model|checkpoint|weights)|(?:saved|wrote"
    r"|written).*final"
)
_RANK = re.compile(
    r"(?<![a-z_-])(?<!local )(?<!node )(?<!group )(?:global[ _]|world_)?rank[ =:]{1,2}(\d{1,6})\b"
)
_LOCAL_RANK = re.compile(r"local[ _-]?rank[ =:]{1,2}(\d{1,3})\b")
_PID = re.compile(r"\b(?:pid[ =:]{1,2}|process (?=\d+ spawned))(\d{1,7})\b")
_NCCL_RANK = re.compile(r"rank (\d{1,6}) nranks (\d{1,6})")
_WORLD_SIZE = re.compile(r"(?:world[ _-]?size[\"']?[ =:]{1,3}|^rank \d+(?: of |/))(\d{1,6})\b")
_NODES = re.compile(r"(?:nnodes|num_nodes|min_nodes)[\"']?[ =:]+(?:[2-9]|[1-9]\d)|node[_-]rank[ =:]+[1-9]")
_LAUNCHER_BANNERS = ("setting omp_num_threads environment variable for each", "world info dict")
_USES_GPU = re.compile(r"NCCL|cuda:\d|GPU available: True|CudaDevice\(|Created device /")


class Introduction(Struct):
    """What a line says about the job's shape."""

    speaker: Speaker | None = None
    world_size: int | None = None
    several_nodes: bool = False
    launcher: bool = False  # Something like torchrun starts the ranks, so srun or mpirun did not.
    communicator: int | None = None  # The size of the NCCL communicator within which the rank counts.


def kind_of(text: str) -> Kind:
    text = text[:400].lower()
    if _RELIEF.search(text):
        return "relief"
    if text.startswith("wandb:") or "warning: " in text:
        return "other"  # wandb's closing summary repeats the metrics, after a crash too.
    if _ALARM.search(text):
        return "alarm"
    if _FINISH.search(text) or _FAINT_FINISH.search(text):
        return "finish"
    if _START.match(text):
        return "start"
    return "progress" if _PROGRESS.search(text) and not _PREPARATION.search(text) else "other"


def uses_gpu(text: str) -> bool:
    return bool(_USES_GPU.search(text, 0, 400))


def introduction(line: Line) -> Introduction | None:
    text = line.text[:400].lower().strip()
    if text.startswith(_LAUNCHER_BANNERS):
        return Introduction(launcher=True)
    if "rank" not in text and "world" not in text and "nodes" not in text:
        return None
    if found := _NCCL_RANK.search(text):
        return Introduction(replace(line.speaker, rank=int(found[1])), communicator=int(found[2]))
    size = _WORLD_SIZE.search(text)
    told = Introduction(world_size=int(size[1]) if size else None, several_nodes=bool(_NODES.search(text)))
    ranks, local, pid = _RANK.findall(text), _LOCAL_RANK.search(text), _PID.search(text)
    # "rank" is also a LoRA setting and a number within a group, so it needs company or first place.
    if len(ranks) == 1 and (pid or local or size or _RANK.match(text)) and "nccl" not in line.whole.lower():
        told.speaker = replace(line.speaker, rank=int(ranks[0]))
    elif pid and local and not ranks:
        told.speaker = line.speaker
    if told.speaker and local:
        told.speaker = replace(told.speaker, local_rank=int(local[1]))
    if told.speaker and pid:
        told.speaker = replace(told.speaker, pid=int(pid[1]))
    return told
