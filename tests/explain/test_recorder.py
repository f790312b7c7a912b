"""Flight-recorder dumps."""

import json
import os
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudoctor.model.errors import UserError
from gpudoctor.readers.collectives.recorder import read_recording
from tests.support.cli import DATA
from tests.support.logs import answer_of, explain

REAL_DUMP = (DATA / "recorded-logs/nccl-groups3/recorder/fr_2").read_bytes()


def entry(seq, name="all_reduce", state="completed", size=8, dtype="Float", **more):
    return {
        "process_group": ("0", "default_pg"),
        "collective_seq_id": seq,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "output_sizes": [[size]],
        "input_dtypes": [dtype],
        "state": state,
        **more,
    }


def pending(seq, name="all_reduce", **more):
    return entry(seq, name, "scheduled", **more)


def transfer(name):
    return pending(1, name, is_p2p=True, p2p_seq_id=1)


ONWARD = [entry(2), entry(3), pending(4)]


def write_dumps(folder, ranks, encode=pickle.dumps):
    config = {"0": {"ranks": str(list(range(len(ranks))))}}
    for rank, entries in enumerate(ranks):
        dump = {"version": "2.10", "pg_config": config, "entries": [entry(1), *entries]}
        (folder / f"trace_{rank}").write_bytes(encode(dump))
    return folder


@pytest.mark.parametrize(
    "encode", [pickle.dumps, lambda dump: json.dumps(dump).encode()], ids=["pickle", "json"]
)
@pytest.mark.parametrize(
    ("ranks", "answer"),
    [
        ([[], [], []], ("healthy", None, [])),
        ([[pending(2)], [], [pending(2)]], ("hung", "collective-wait", [1])),
        ([[pending(2)]] * 3, ("hung", "collective-wait", [])),
        ([[pending(2, size=9)], [pending(2)], [pending(2)]], ("hung", "collective-mismatch", [0])),
        ([[pending(2)], [pending(2)], [pending(2, dtype="Half")]], ("hung", "collective-mismatch", [2])),
        ([[pending(2)], [pending(2, "broadcast")]], ("hung", "collective-mismatch", [])),
        ([[pending(2, "all_to_all", size=size)] for size in (1, 2, 2)], ("hung", "collective-wait", [])),
        (
            [[pending(2, "all_to_all", output_sizes=[[size]])] for size in (8, 8, 9)],
            ("hung", "collective-mismatch", []),
        ),
        (
            [[entry(2, size=size), entry(3), pending(4)] for size in (8, 7, 8)],
            ("hung", "collective-mismatch", [1]),
        ),
        ([[transfer("recv 0<-1")], [transfer("recv 1<-0")]], ("hung", "collective-mismatch", [0, 1])),
        ([[transfer("recv 0<-1")], [transfer("recv 1<-2")], []], ("hung", "collective-wait", [2])),
        (
            [[pending(2, "_all_gather_base", output_sizes=[[size]])] for size in (24, 16, 24)],
            ("hung", "collective-mismatch", [1]),
        ),
        (
            [[pending(2, "all_gather", size=size, output_sizes=[[1], [2], [2]])] for size in (1, 2, 2)],
            ("hung", "collective-wait", []),
        ),
        (
            [[pending(2, "all_to_all", dtype=dtype)] for dtype in ("Half", "Float", "Float")],
            ("hung", "collective-mismatch", [0]),
        ),
        ([[pending(2)], [pending(2)], [pending(2, "coalesced")]], ("hung", "collective-mismatch", [2])),
        (
            [[entry(2, "broadcast"), pending(3)], [pending(2, "broadcast")], [pending(2, "broadcast")]],
            ("hung", "collective-wait", []),
        ),
        ([ONWARD, [pending(2), pending(3)], ONWARD], ("hung", "collective-wait", [1])),
        ([ONWARD, ONWARD, [pending(2), pending(3), pending(4)]], ("hung", "collective-wait", [2])),
        ([ONWARD, ONWARD, [entry(2), pending(3), pending(4)]], ("hung", "collective-wait", [])),
        ([[entry(2), entry(3)], [pending(2), pending(3)]], ("hung", "collective-wait", [])),
    ],
    ids=[
        "finished", "absent", "all arrived", "size", "dtype", "tie", "uneven splits", "splits that do not add up",
        "earlier mismatch", "cycle", "pipeline", "output size", "uneven shares", "dtype of splits", "coalesced",
        "root ran ahead", "early dump", "GPU stopped reporting", "one call behind", "peer aborted",
    ],
)  # fmt: skip
def test_answer(ranks, answer, encode, tmp_path):
    assert answer_of(explain(write_dumps(tmp_path, ranks, encode))) == answer


def test_a_truncated_dump_is_a_gap_and_no_accusation(tmp_path):
    write_dumps(tmp_path, [[pending(2)], [], [pending(2)]])
    os.truncate(tmp_path / "trace_2", 100)
    report = explain(tmp_path)
    assert report.culprit_ranks == [1]
    assert [gap.what for gap in report.gaps] == [f"{tmp_path}/trace_2"]


def test_a_pickle_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "trace_0").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(UserError, match="was not run"):
        explain(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02N" + b"r\xff\xff\xff\x7f.",  # Asks for a memo of two billion slots.
        b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.",  # Hashing this key overflows the C stack.
        b"\x80\x02})" + b"2\x86" * 80 + b"Ns.",  # Hashing this one takes 2**80 steps.
    ],
    ids=["memory", "depth", "time"],
)
def test_a_pickle_bomb_does_not_stop_the_other_inputs(data, tmp_path):
    write_dumps(tmp_path, [[pending(2)], [], [pending(2)]])
    (tmp_path / "trace_2").write_bytes(data)
    report = explain(tmp_path)
    assert report.culprit_ranks == [1]
    assert f"{tmp_path}/trace_2" in [gap.what for gap in report.gaps]


@given(st.integers(2, len(REAL_DUMP) - 1))
def test_a_dump_cut_anywhere_is_unreadable(length):
    assert not read_recording(REAL_DUMP[:length], "fr_2").readable


GLOO_JOB = """
import datetime, pathlib, sys, torch, torch.distributed as dist
rank, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/.store", rank=rank, world_size=2)
dist.all_reduce(torch.ones(4))
if rank == 0:
    options = dist.AllreduceOptions()
    options.timeout = datetime.timedelta(seconds=0.5)
    try:
        dist.group.WORLD.allreduce([torch.ones(4)], options).wait()
    except RuntimeError:
        pass
c10d = torch._C._distributed_c10d
(folder / f"pickle/trace_{rank}").write_bytes(c10d._dump_fr_trace())
(folder / f"json/trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
sys.stdin.read()
"""


def test_real_gloo_dumps_taken_after_a_timeout(tmp_path):
    for form in ("pickle", "json"):
        (tmp_path / form).mkdir()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", GLOO_JOB]
    with subprocess.Popen([*command, "1", tmp_path], env=environment, stdin=subprocess.PIPE):
        subprocess.run([*command, "0", tmp_path], env=environment, stdin=subprocess.DEVNULL, timeout=120)
    for form in ("pickle", "json"):
        assert answer_of(explain(tmp_path / form)) == ("hung", "collective-wait", [1])
