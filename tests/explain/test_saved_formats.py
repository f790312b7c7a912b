"""Evidence that any release saved opens whole. The samples are those releases' own files: never rewrite one."""

import json

import pytest
from msgspec import Struct
from msgspec.structs import asdict, astuple

from gpudoctor.model.evidence import VERSION, Member
from gpudoctor.model.stacks import Frame, Thread
from gpudoctor.readers.saved import read_saved
from tests.support.cli import DATA, gpudoctor_json

SAMPLES = DATA / "evidence"


def without(old, *keys):
    return {key: value for key, value in old.items() if key not in keys}


def keeps_dumps(dumps, thread):
    """Tell whether a thread's series has the earlier dumps of format 2. A recording stands for their stacks."""
    series = thread.series
    kept = [(dump.get("seen_at", [0])[0], dump.get("facts", {})) for dump in dumps] == series.facts
    stacks = [[Frame(**frame) for frame in dump.get("frames", [])] for dump in dumps]
    return kept and (series.rate > 0 or all(stack in series.each_stack() for stack in stacks))


def keeps_all(old, new):
    """Tell whether every value of the JSON `old` is in its place in `new`, which was read from a sample."""
    if isinstance(new, Thread) and "earlier" in old:
        dumps, old = old["earlier"], without(old, "earlier")
        if not keeps_dumps(dumps, new):
            return False
    if isinstance(new, Member) and "trace" in old.get("profile", {}):
        profile = old["profile"]
        old = old | {"profile": without(profile, "trace", "worker")}
        if not keeps_all(profile["trace"], new.recording):
            return False
        if "worker" in profile and not keeps_all({"profile": profile["worker"]}, new.profiled_worker):
            return False
    if isinstance(new, Struct):
        new = astuple(new) if isinstance(old, list) else asdict(new)
    if isinstance(old, dict):
        new = {str(key): value for key, value in new.items()}
        return all(key in new and keeps_all(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(keeps_all, old, new))
    return new == (pytest.approx(old, abs=0.001) if isinstance(old, float) else old)


@pytest.mark.parametrize(
    ("sample", "expected"),
    [
        ("format-1.json", "format-1-migrated.json"),
        ("format-2.json", "format-2.json"),
        ("format-2-profile.json", "format-2-profile.json"),
        ("format-3.json", "format-3.json"),
        ("format-3-memory.json", "format-3-memory.json"),
        ("run-0.3/attempt-2/evidence.json", "run-0.3/attempt-2/evidence.json"),
        ("run-0.2/attempt-2/evidence.json", "run-0.2/attempt-2/evidence.json"),
    ],
)
def test_nothing_is_lost_in_reading(sample, expected):
    jobs = read_saved((SAMPLES / sample).read_bytes())
    assert keeps_all(json.loads((SAMPLES / expected).read_bytes())["jobs"], jobs)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_sample_of_every_format_gives_its_answer(version):
    sample = SAMPLES / f"format-{version}.json"
    assert json.loads(sample.read_bytes())["version"] == version
    report = gpudoctor_json("explain", sample)
    assert (report["verdict"], report["cause"], report["culprit_ranks"]) == ("hung", "dataloader-wait", [1])
    assert report["chain"][-1]["resource"].endswith("shard-1-05.bin")


def test_a_profile_of_format_2_gives_its_answer():
    report = gpudoctor_json("explain", SAMPLES / "format-2-profile.json")
    assert (report["verdict"], report["cause"]) == ("slow", "input-bound")
    assert report["hot_spots"][0]["in_workers"]


def test_a_look_at_memory_of_format_3_gives_its_answer():
    report = gpudoctor_json("explain", SAMPLES / "format-3-memory.json")
    assert (report["verdict"], report["holders"][0]["name"]) == ("growing", "outputs")
