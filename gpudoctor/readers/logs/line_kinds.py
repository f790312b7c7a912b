"""What the words of a log's ordinary lines tell: how the work ends, and who takes part."""

import re
from functools import lru_cache
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gpudoctor.frameworks.registry.known import gather
from gpudoctor.frameworks.registry.patterns import any_of
from gpudoctor.readers.logs.statements import is_stated
from gpudoctor.readers.text.prefixes import LogLine, Speaker

LineKind = Literal[
    "reply",  # A server answered a request. It may have been queued long before.
    "idle",  # A server is up.
    "result",  # The job reported a score, or wrote its output.
    "closing",  # Words with which programs end, and so do their parts.
    "finish",  # All the work is done.
    "alarm",
    "relief",  # A wait is over.
    "start",
    "ignored",
    "other",
]

_ALARM = re.compile(
    r"\b(?:h[au]ng(?:s|ing)?|stuck|stall(?:ed|s)?|fr[eo]e?z(?:es?|en)|nothing(?! chang| to do)"
    r"|no (?:new|more|further|output|progress)"
    r"|never|dead(?:lock)?|died?|crash\w*|kill\w*|abort\w*|fail(?:ed|ure|s)|fatal|waiting|silen\w+|stops"
    r"|timed out|ended by|closed by|broken pipe|disconnected)\b"
    r"|\berror\b(?![ =:_]*(?:rate|[\d.]+))"
)
_RELIEF = re.compile(
    r"lock \d+ acquired|nfs: server \S+ ok|completed store-based barrier|network error resolved"
    r"|connection restored to"
)
_FINISH_LINES = gather(lambda one: one.finish_lines)
SKIM_MARKS = (
    "(?i:acquired on|nfs: server|completed store-based barrier|error resolved|connection restored)",
    "(?i:training (?:complete|finished|done)|finished training|final model)",
    *(f"(?i:{re.escape(line.words)})" for line in _FINISH_LINES if line.skimmed),
)
_SERVER_IS_UP = "application startup complete"
# Most lines of work hold one of these, in any case. They are far too common to read around each.
WORK_MARKS = (
    any_of(("epoch", *gather(lambda one: one.counter_words))) + r"[ =:#\[(\"']{0,4}\d",
    "loss|ppl|perplexity|reward|it/s|s/it",
    _SERVER_IS_UP,
    '" 200',
)
_REPLY = re.compile(r"\bpost \S{1,200} \"?http/[\d.]+\"? 200|\"post [^\"]{1,200}\" 200")
_IDLE = re.compile(
    rf"\"get [^\"]{{1,200}}\" 200|{_SERVER_IS_UP}|running on (?:local url: +)?https?://"
    r"|server is (?:\w+ ){0,3}(?:ready|listening)"
)
_OUTPUT = r"\b(?:results?|outputs?|predictions?|metrics|summary|report|scores|figure|plot|submission)"
_SCORE = r"(?:acc(?:uracy)?|f1|auc|auroc|bleu|rouge\w*|psnr|ssim|m?iou|map|dice|mae|rmse|wer|precision|recall|score)"
_RESULT = re.compile(
    rf"{_OUTPUT}\b.{{0,40}}\b(?:saved|written|stored|exported)\b|\b(?:saved|wrote)\b.{{0,30}}{_OUTPUT}\b"
    rf"|\b(?:test|final|overall).{{0,30}}(?<![a-z]){_SCORE}(?:@\d+)?[\"']? ?[=:] *\d+\.\d"
    r"|\b(?:eval(?:uation)?|test(?:ing)?|benchmark|prediction|generation)(?: is| has)? (?:done|finished|completed?)\b"
    r"|\b(?:finished|completed|done) (?:evaluat|test|predict|generat)"
)
_CLOSING = re.compile(
    r"^\W*(?:done|finished|completed?|success)\W*$"
    r"|\b(?:job|run|script|program|experiment)s?(?: \S*\d\S*)? (?:done|finished|completed?|ended)\b"
    r"|\b(?:total|elapsed|training|running|execution|end) (?:run ?)?time\b|\btraining took\b"
    r"|\b(?:finished|completed) all \w+\W*$|\ball \w+ (?:are )?(?:done|finished|completed?)\W*$"
    r"|^real\s+\d+m|完成\W*$|结束\W*$|완료\W*$"
)
_NONZERO = re.compile(r"(?<!\d)(?!200\b)0*[1-9]\d*")
_START = re.compile(r"\W*(?:saving|writing|compiling|building|loading|initiali[sz]ing|connecting|entering)\b")
_WORK = r"(?<![a-z])(?<!auto-)(?:(?:pre-?)?train(?:ing)?|(?:fine-?)?tuning|inference)"
# A batch script prints none of these after a program that died, as it may "Training finished".
_OWN_FINISH = re.compile(
    r"early[ -]stopping(?: triggered| at\b| after\b|[^\w:]*$)|stopp(?:ing|ed) early"
    r"|^successfully completed\.$|application shutdown complete"
    r"|(?:saved|wrote) (?:the )?final (?:model|checkpoint|weights)|final (?:model|checkpoint|weights) (?:saved|written)"
    rf"|{any_of(line.pattern or re.escape(line.words) for line in _FINISH_LINES)}"
)
_FINISH = re.compile(
    rf"{_WORK}(?: has| is| was)?(?: successfully)? (?:completed?|finish(?:ed)?|done|succeeded)"
    r"|(?:finished|completed|done|end of) (?:training|fine-?tuning)|^\W*end training\W*$"
    rf"|(?:^\W*|(?:{_WORK}|\b(?:job|run|script|program|experiment))(?: [\w'-]*\d[\w'-]*)?(?: has| was)? )"
    r"(?:finished|completed) successfully"
    rf"|^\W*all done\W*$|{_OWN_FINISH.pattern}"
)
# Each of those holds one of these, which are far quicker to look for.
_FINISH_WORDS = (
    "complet",
    "finish",
    "done",
    "succe",
    "end of",
    "end train",
    "final",
    "early",
    *(line.words for line in _FINISH_LINES),
)
# Words just before or after a finish that confine it to a part of the job, or make it the time of something else.
_PART = r"(?:epoch|fold|trial|stage|phase|round|shard|chunk|batch|task|seed|warm-?up)"
_PART_BEFORE = re.compile(rf"\b(?:{_PART}[ #=]*[\d/]*\W*|(?:after|before) (?:the )?)$")
_PART_AFTER = re.compile(
    rf"[ :]+(?:(?:for|of|on|in) )?(?:(?:the|this|one|\d+) )?(?:{_PART}|step|iteration)\b|[ :]+\d+ ?(?:/|of) ?\d"
)
# A status line counts things that may sound alarming: "Waiting: 3 reqs", "failed=0".
_QUEUE = re.compile(r"\b(?:waiting|running|pending)(?:[ _-]req\w*)?[\"']?[:=] ?(\d+)\b(?![.:])")
_NO_THROUGHPUT = re.compile(r"(?<![\d.])0(?:\.0+)? tok\w*/s|\(token/s\): 0(?:\.0+)?(?![\d.])")
_NONE_OF_THEM = re.compile(r"\b\w+[\"']?[:=] ?0(?![\w.:])|(?<![\w.] )(?<![\w.:])0 \w+(?=[,;)]|$)")
_RANK = re.compile(
    r"(?<![a-z_-])(?<!local )(?<!node )(?<!group )(?:global[ _]|world_)?rank[ =:]{1,2}(\d{1,6})\b"
)
_LOCAL_RANK = re.compile(r"local[ _-]?rank[ =:]{1,2}(\d{1,3})\b")
_PID = re.compile(r"\b(?:pid[ =:]{1,2}|process (?=\d+ spawned))(\d{1,7})\b")
_NCCL_RANK = re.compile(r"rank (\d{1,6}) nranks (\d{1,6})")
_BUS_ID = re.compile(r"busid ([\da-f]{1,16})\b")
_WORLD_SIZE = re.compile(r"(?:world[ _-]?size[\"']?[ =:]{1,3}|^rank \d+(?: of |/))(\d{1,6})\b")
_NODES = re.compile(r"(?:nnodes|num_nodes|min_nodes)[\"']?[ =:]+(?:[2-9]|[1-9]\d)|node[_-]rank[ =:]+[1-9]")
_LAUNCHER_BANNERS = gather(lambda one: one.launcher_banners)
_RESULT_LINES = gather(lambda one: one.result_lines)
_IGNORED_LINES = gather(lambda one: one.ignored_lines)
_USES_GPU = re.compile(any_of(gather(lambda one: one.gpu_lines)))


class JobShapeHint(Struct):
    """What a line says about the job's shape."""

    speaker: Speaker | None = None
    world_size: int | None = None
    several_nodes: bool = False
    launcher: bool = False  # Something like torchrun starts the ranks, so srun or mpirun did not.
    communicator: int | None = None  # The size of the NCCL communicator within which the rank counts.
    bus_id: int | None = None  # The PCI address of the speaker's GPU.


def kind_of(text: str) -> LineKind:
    # Lines of progress differ in their numbers, of which only zero and HTTP's 200 have a meaning.
    return _kind_of(_NONZERO.sub("1", text[:400].lower()))


@lru_cache(maxsize=4096)
def _kind_of(text: str) -> LineKind:
    if _RELIEF.search(text):
        return "relief"
    if text.startswith(_RESULT_LINES):
        return "result"
    if text.startswith(_IGNORED_LINES):
        return "ignored"
    if "warning: " in text:
        return "ignored"
    if _ALARM.search(text) and _ALARM.search(_NONE_OF_THEM.sub("", _QUEUE.sub("", text))):
        return "alarm"
    if _finishes_the_job(text):
        return "finish"
    if _START.match(text):
        return "start"
    if _REPLY.search(text):
        return "reply"
    return _kind_of_status(text)


def _kind_of_status(text: str) -> LineKind:
    if _NO_THROUGHPUT.search(text) and (queues := _QUEUE.findall(text)):
        return "idle" if set(queues) == {"0"} else "alarm"
    if _IDLE.search(text):
        return "idle"
    if (found := _RESULT.search(text)) and is_stated(found):
        return "result"
    return "closing" if (found := _CLOSING.search(text)) and is_stated(found) else "other"


def _finishes_the_job(text: str) -> bool:
    """Only the end of all the work counts. An epoch, a download or a bare "done" may be followed by more."""
    if not any(word in text for word in _FINISH_WORDS) or not (found := _FINISH.search(text)):
        return False
    is_of_a_part = _PART_BEFORE.search(text, 0, found.start()) or _PART_AFTER.match(text, found.end())
    return not is_of_a_part and is_stated(found)


def is_the_programs_own_finish(finish: str) -> bool:
    """Whether a finish can be believed whatever the log's progress had come to."""
    return bool(_OWN_FINISH.search(finish[:400].lower()))


def uses_gpu(text: str) -> bool:
    return bool(_USES_GPU.search(text, 0, 400))


def shape_hint(line: LogLine) -> JobShapeHint | None:
    text = line.text[:400].lower().strip()
    if text.startswith(_LAUNCHER_BANNERS):
        return JobShapeHint(launcher=True)
    if "rank" not in text and "world" not in text and "nodes" not in text:
        return None
    if found := _NCCL_RANK.search(text):
        bus_id = int(bus[1], 16) if (bus := _BUS_ID.search(text)) else None
        return JobShapeHint(
            replace(line.speaker, rank=int(found[1])), communicator=int(found[2]), bus_id=bus_id
        )
    size = _WORLD_SIZE.search(text)
    hint = JobShapeHint(world_size=int(size[1]) if size else None, several_nodes=bool(_NODES.search(text)))
    ranks, local, pid = _RANK.findall(text), _LOCAL_RANK.search(text), _PID.search(text)
    # "rank" is also a LoRA setting and a number within a group, so it needs company or first place.
    if len(ranks) == 1 and (pid or local or size or _RANK.match(text)) and "nccl" not in line.whole.lower():
        hint.speaker = replace(line.speaker, rank=int(ranks[0]))
    elif pid and local and not ranks:
        hint.speaker = line.speaker
    if hint.speaker and local:
        hint.speaker = replace(hint.speaker, local_rank=int(local[1]))
    if hint.speaker and pid:
        hint.speaker = replace(hint.speaker, pid=int(pid[1]))
    return hint
