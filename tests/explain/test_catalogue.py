"""A cause is one entry: the engine holds no list of codes, and finds whatever signs an entry has."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpudoctor
from gpudoctor.causes import death_codes, noise, wait_codes
from gpudoctor.causes.catalogue import CATALOGUE
from gpudoctor.causes.entry import Cause, FrameSign
from gpudoctor.causes.line_sign import LineSign
from gpudoctor.model.stacks import Frame
from gpudoctor.readers.logs import prefilter
from gpudoctor.readers.text import signs, streams
from tests.support.logs import answer_of, explain

SOURCE = Path(gpudoctor.__file__).parent
PLAIN_WORDS = {"stopped"}  # Also a state of a process.


def entry(kind, **fields):
    return Cause(code="new", kind=kind, title="New", explanation="", remedies=("Mend it.",), **fields)


def values_in(tree):
    """Its string literals, without those that define a type such as Literal["sleep", ...]."""
    if isinstance(tree, ast.Subscript) and ast.unparse(tree.value) == "Literal":
        return
    if isinstance(tree, ast.Constant):
        yield tree
    for child in ast.iter_child_nodes(tree):
        yield from values_in(child)


def test_no_code_of_a_wait_or_death_is_spelt_out_beyond_the_catalogue():
    codes = {code for code, cause in CATALOGUE.items() if cause.kind != "node"}
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}: {node.value}"
        for path in SOURCE.rglob("*.py")
        if path.relative_to(SOURCE).parts[0] not in ("causes", "frameworks", "demo")
        for node in values_in(ast.parse(path.read_text()))
        if node.value in codes - PLAIN_WORDS
    ]
    assert found == []


def test_constants_and_traits_name_causes_that_exist():
    named = {code for cause in CATALOGUE.values() for code in cause.explains}
    for module in (death_codes, wait_codes):
        named |= {value for name, value in vars(module).items() if name.isupper()}
    assert named <= set(CATALOGUE)


@pytest.mark.parametrize(
    ("kind", "fields", "complaint"),
    [
        ("death", {"frames": (FrameSign("x.py"),)}, "only a wait is recognised"),
        ("death", {"syscalls": "read"}, "only a wait is recognised"),
        ("death", {"lines": (LineSign("x", weight="wait"),)}, "only a wait has lines"),
        ("node", {"lines": (LineSign("x"),)}, "found by a check"),
        ("wait", {"lines": (LineSign("x"),)}, "needs weight"),
        ("wait", {"explains": ("sigkill",)}, "only a death"),
        ("wait", {"restart": "never"}, "restarts every hang"),
    ],
)
def test_an_entry_that_could_do_nothing_is_refused(kind, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        entry(kind, **fields)


# A frame for each sign that counts only inside some library.
LIBRARY_FRAMES = [
    Frame(function, f"/v/site-packages/{file}", 1)
    for file, function in [
        ("torch/utils/data/_utils/worker.py", "_worker_loop"),
        ("torch/storage.py", "_share_fd_cpu_"),
        ("torch/serialization.py", "_save"),
        ("ray/_private/function_manager.py", "_load_actor_class_from_gcs"),
        ("torch/distributed/elastic/rendezvous/c10d_rendezvous_backend.py", "create_backend"),
        ("torch/nn/parallel/distributed.py", "forward"),
        ("torch/distributed/distributed_c10d.py", "all_reduce"),
        ("accelerate/commands/launch.py", "simple_launcher"),
        ("multiprocessing/connection.py", "_send"),
        ("multiprocessing/popen_fork.py", "_launch"),
        ("multiprocessing/resource_sharer.py", "get_connection"),
    ]
]


def test_each_sign_is_found_in_its_own_example():
    everything = [(cause.code, sign) for cause in CATALOGUE.values() for sign in cause.lines]
    everything += [(None, sign) for sign in noise.UNEXPLAINED]
    misread = []
    for code, sign in everything:
        frames = [
            f for f in LIBRARY_FRAMES if sign.inside and re.search(sign.inside, f"{f.file}:{f.function}")
        ]
        found = signs.match_sign(sign.example, frames[:1])
        if found != signs.Match(code, sign):
            misread.append((sign.line, found and found.sign.line))
    assert misread == []


def forget_signs():
    signs._table.cache_clear()
    prefilter._searcher.cache_clear()


@pytest.fixture
def add_cause():
    def add(cause):
        CATALOGUE[cause.code] = cause
        forget_signs()

    yield add
    CATALOGUE.pop("new", None)
    forget_signs()


@pytest.mark.parametrize(
    ("cause", "verdict"),
    [
        (entry("death", lines=(LineSign("the flux is gone"),)), "failed"),
        (entry("wait", blames_speaker=True, lines=(LineSign("the flux is gone", weight="wait"),)), "hung"),
    ],
    ids=["death", "wait"],
)
def test_a_new_entry_is_found_in_the_middle_of_a_skimmed_log(cause, verdict, add_cause, tmp_path):
    filler = ("=" * 63 + "\n") * (3 * streams.BLOCK_SIZE // 64 + 500)  # It is no sign of work.
    log = tmp_path / "job.log"
    log.write_text(f"[rank0]: hello\n{filler}[rank1]: the flux is gone\n{filler}")
    unknown = explain(log)
    assert (unknown.cause, [gap.what for gap in unknown.gaps]) == (None, [f"the middle of {log}"])
    add_cause(cause)
    report = explain(log)
    assert answer_of(report) == (verdict, "new", [1])
    assert report.gaps == []  # Reading the middle whole could not change this answer.


# Tables of frames are built on import, so the entry has to be there first.
WITH_A_NEW_WAIT = """
import sys
from gpudoctor.causes import waits
from gpudoctor.causes.entry import Cause, FrameSign
sign = FrameSign(r"flux\\.py$", "charge")
waits.CAUSES += (Cause(code="new", kind="wait", title="New", explanation="", remedies=("Mend it.",), frames=(sign,)),)
from pathlib import Path
from tests.support.logs import explain
print(explain(Path(sys.argv[1])).cause)
"""


def test_a_new_wait_is_found_by_its_frames(tmp_path):
    dump = tmp_path / "dump.txt"
    dump.write_text('Thread 9 (idle): "MainThread"\n    charge (flux.py:3)\n    <module> (train.py:8)\n')
    assert explain(dump).cause is None
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_NEW_WAIT, dump],
        cwd=SOURCE.parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == "new\n", done.stderr
