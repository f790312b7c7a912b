"""What we read from a rank's memory, against the dump that torch itself then writes."""

import json
import pickle

import msgspec
import pytest

from gpudoctor.probes.job.collectives.rings import find_recorders, read_ring
from gpudoctor.probes.job.collectives.torch_build import describe_build, torch_libraries
from gpudoctor.probes.proc.process_memory import Memory
from gpudoctor.probes.proc.procfs import ProcFs
from gpudoctor.readers.collectives.recorder_entries import Entry
from tests.torch_versions.launch import has_nccl2, release
from tests.torch_versions.stage import Stage, read_rank

pytestmark = pytest.mark.compat

RING_SIZE = 20  # The NCCL ring wraps round, and gloo's stays nearly empty.


def rings_of(pid):
    with Memory(ProcFs(), pid) as memory:
        recorders = find_recorders(memory, describe_build(memory, torch_libraries(memory), {}))
        return {
            "gloo" if recorder.backend == "gloo" else "gpu": read_ring(memory, recorder, history=RING_SIZE)
            for recorder in recorders
        }


def has_retired_its_finished_calls(pid):
    """nccl2's watchdog may get to an earlier call after a later one, and the dump would then differ."""
    earlier = rings_of(pid)["gpu"].entries[:-1]
    return all(one.retired for one in earlier if not one.is_p2p and "coalesced" not in one.profiling_name)


def comparable(entries):
    """Only a dump can ask the GPU whether a call has started."""
    return [msgspec.structs.replace(entry, state="", frames=None) for entry in entries]


def test_every_entry_and_group_equals_the_dump(torch, jobs):
    stage = Stage(jobs, torch, TORCH_NCCL_TRACE_BUFFER_SIZE=str(RING_SIZE))
    stage.begin("varied")
    stage.wait_for_standstill()
    stage.wait_until(lambda: all(map(has_retired_its_finished_calls, stage.ready_ranks())))
    read = [rings_of(pid) for pid in stage.ready_ranks()]
    stage.end()

    for rank, rings in enumerate(read):
        assert set(rings) == ({"gpu", "gloo"} if release(torch) >= (2, 8) else {"gpu"})
        dumps = {kind: pickle.loads((jobs.folder / f"dump-{kind}-{rank}").read_bytes()) for kind in rings}
        for kind, ring in rings.items():
            assert ring.entries
            assert comparable(ring.entries) == comparable(
                msgspec.convert(dumps[kind]["entries"], list[Entry])
            )
        assert len(rings["gpu"].entries) == RING_SIZE
        assert rings["gpu"].entries[-1].retired == (rank == 1)
        groups = dumps["gpu"]["pg_config"]
        assert rings["gpu"].members == {name: json.loads(group["ranks"]) for name, group in groups.items()}


def test_an_open_batch_of_transfers_is_not_taken_for_a_collective(torch, jobs):
    if has_nccl2(torch):
        pytest.skip("nccl2's groups do not list their open calls")
    stage = Stage(jobs, torch, TORCH_FR_BUFFER_SIZE="0", TORCH_NCCL_TRACE_BUFFER_SIZE="0")
    stage.begin("late_for_batches")
    stage.wait_for_places()

    def open_calls():
        tracks = read_rank(stage.ready_ranks()[0], 0).tracks
        return [
            call.op for track in tracks if track.backend == "nccl" for call in track.calls if not call.done
        ]

    # Until the watchdog's next round, the calls of the steps before are still listed.
    stage.wait_until(lambda: open_calls().count("all_reduce") == 1)
    assert set(open_calls()) == {"send", "all_reduce"}
