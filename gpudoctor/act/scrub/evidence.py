"""Say what becomes of each text in the evidence. A field that is not listed here is treated as private."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.inspect import LiteralType, StructType, type_info
from msgspec.structs import astuple, replace

from gpudoctor.act.scrub.pseudonyms import Pseudonyms
from gpudoctor.causes.waits import CAUSES
from gpudoctor.diagnose.slowness.pauses import EXPLICIT_COLLECTION
from gpudoctor.diagnose.waits.printed import TELLING_WORDS
from gpudoctor.diagnose.waits.thread_wait import WORK_WAIT
from gpudoctor.model.evidence import Evidence
from gpudoctor.model.stacks import Frame
from gpudoctor.model.starts import Interface, gloo_order
from gpudoctor.readers.text.literals import mask_code
from gpudoctor.readers.text.secrets import mask_text

# The words of the kernel, the driver and torch, and the names of functions and variables.
_PUBLIC = (
    "Call.op Call.shape Communicator.hash Container.item_type Container.kind Container.name Container.owner "
    "Frame.function Gap.kind Member.name Member.state RankGpu.name Resource.filesystem Share.loading Syscall.name "
    "Thread.state Thread.wchan Track.backend Track.description Track.group BadLoss.name BadLoss.place"
)
_OUR_SENTENCES = "Gap.what Gap.why Gap.fix OomKill.seen"
_SOURCE = (
    "Thread.source Thread.library_source Thread.rank_test Decision.text StackSeries.sources Container.source "
    "Bound.source"
)
_OUTPUT = "OutputLine.text Citation.text BadLoss.checkpoint"
_LEFT_OUT = "…"

Scrub = Callable[[str], str]


def scrubbed(jobs: Sequence[Evidence], keep_text: bool) -> list[Evidence]:
    """Return a copy of `jobs` that is judged alike. With `keep_text`, it has their output and source lines."""
    structs = list(_structs_in(jobs))
    hosts = (getattr(one, field, None) for one in structs for field in ("host", "hostname", "runs_on"))
    users = (job.overview.user for job in jobs if job.overview)
    pseudonyms = Pseudonyms(filter(None, hosts), filter(None, users))
    # Stand-ins rise in the order of first use, and the order of two addresses decides which gloo rank dials.
    for address in sorted((one.address for one in structs if isinstance(one, Interface)), key=gloo_order):
        pseudonyms.name(address)
    functions = {name for one in structs if isinstance(one, Frame) for name in one.function.split(".")}
    source, output = _only(_telling_calls(functions)), _only(TELLING_WORDS)
    # Secrets are masked again, because the release that saved the evidence may have known fewer.
    if keep_text:
        source, output = _after(mask_code, pseudonyms.text), _after(mask_text, pseudonyms.text)
    scrubs: dict[str, Scrub] = {
        "Thread.name": _after(mask_text, pseudonyms.text),  # A program may name a thread after its URL.
        **dict.fromkeys(_PUBLIC.split(), str),
        **dict.fromkeys(_OUR_SENTENCES.split(), _after(mask_text, pseudonyms.prose)),
        **dict.fromkeys(_SOURCE.split(), source),
        **dict.fromkeys(_OUTPUT.split(), output),
    }

    def copy(value: Any, scrub: Scrub) -> Any:
        if isinstance(value, str):
            return scrub(value)
        if isinstance(value, list | tuple):
            return type(value)(copy(item, scrub) for item in value)
        if isinstance(value, dict):  # The keys are the names of groups, calls and variables.
            return {key: copy(item, scrub) for key, item in value.items()}
        if not isinstance(value, Struct):
            return value
        fields = ((name, f"{type(value).__name__}.{name}") for name in _open_fields(type(value)))
        return replace(
            value,
            **{name: copy(getattr(value, name), scrubs.get(key, pseudonyms.name)) for name, key in fields},
        )

    return [copy(job, pseudonyms.name) for job in jobs]


def _after(first: Scrub, second: Scrub) -> Scrub:
    return lambda text: second(first(text))


def _telling_calls(functions: set[str]) -> re.Pattern[str]:
    """A call into C leaves no frame, so the verdict may rest on these parts of a source line."""
    calls = (cause.source for cause in CAUSES if cause.source)
    on_stacks = (rf"(?i:\b{name}\b\(?)" for name in functions if name.isidentifier())  # Public already.
    return re.compile("|".join((*calls, WORK_WAIT.pattern, EXPLICIT_COLLECTION.pattern, *on_stacks)))


def _only(pattern: re.Pattern[str]) -> Scrub:
    """Return what leaves out all of a line but the parts that `pattern` finds."""

    def scrub(line: str) -> str:
        parts = list(pattern.finditer(line))
        lead = "" if parts and parts[0].start() == 0 else _LEFT_OUT
        return lead + "".join(part[0] + _LEFT_OUT for part in parts)

    return scrub


def _structs_in(value: object) -> Iterator[Struct]:
    if isinstance(value, Struct):
        yield value
        value = astuple(value)
    for item in value if isinstance(value, list | tuple) else ():
        yield from _structs_in(item)


@functools.cache
def _open_fields(kind: type[Struct]) -> list[str]:
    """Return the names of all fields but those whose value is one of a few fixed words."""
    info = type_info(kind)
    assert isinstance(info, StructType)
    return [field.name for field in info.fields if not _is_fixed(field.type)]


def _is_fixed(info: object) -> bool:
    parts = (*getattr(info, "types", ()), getattr(info, "item_type", None))
    return any(isinstance(one, LiteralType) for one in (info, *parts))
