"""Parse the per-process files of /proc."""

from gpudoctor.frameworks.registry.known import variable_names
from gpudoctor.model.process import Process
from gpudoctor.readers.text.secrets import mask_command

_LONGEST_WORD = 2048
_MOST_WORDS = 256
# Spelt out, since importing `injob.arming` would slow every command's start.
_SUPERVISOR = "GPUDOCTOR_SUPERVISOR"
_SUPERVISORS_COPY = "PYTHON_GPUDOCTOR_COPY_" + _SUPERVISOR

# An environment holds credentials, so only the keys that place a process in a job are kept.
_KEPT_VARIABLES = {name.encode() for name in (*variable_names(), _SUPERVISOR, _SUPERVISORS_COPY)}


def text(raw: bytes) -> str:
    """Decode bytes that a process chose. Lone surrogates would break JSON and the terminal."""
    return raw.decode(errors="backslashreplace")


def parse_stat(raw: bytes) -> Process:
    # The name may hold spaces and brackets, and so forge the fields after it.
    head, _, tail = raw.rpartition(b")")
    pid, _, name = head.partition(b" (")
    fields = tail.split()
    return Process(
        pid=int(pid),
        name=text(name),
        state=fields[0].decode(),
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        flags=int(fields[6]),
        thread_count=int(fields[17]),
        start_ticks=int(fields[19]),
        stack_start=int(fields[25]),
        failed=fields[0] == b"Z" and fields[49:50] not in ([], [b"0"]),
    )


def parse_status(raw: bytes) -> dict[str, list[str]]:
    """The words after each `Key:` of `status`, `io` or `fdinfo`."""
    pairs = (line.partition(b":") for line in raw.split(b"\n"))
    return {text(key): text(value).split() for key, _, value in pairs}


def parse_cmdline(raw: bytes) -> list[str]:
    words = raw.rstrip(b"\0").split(b"\0")[:_MOST_WORDS] if raw.strip(b"\0") else []
    return mask_command([text(word[:_LONGEST_WORD]) for word in words])


def parse_environ(raw: bytes) -> dict[str, str] | None:
    """The allow-listed variables, or None where setproctitle has wiped the block."""
    if b"=" not in raw:
        return None
    pairs = (entry.partition(b"=") for entry in raw.split(b"\0"))
    kept = {text(key): text(value[:_LONGEST_WORD]) for key, _, value in pairs if key in _KEPT_VARIABLES}
    if copy := kept.pop(_SUPERVISORS_COPY, None):
        kept.setdefault(_SUPERVISOR, copy)
    return kept
