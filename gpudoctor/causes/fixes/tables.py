"""All the tables of fixes, joined."""

from gpudoctor.causes.fixes import (
    collectives,
    gpu_memory,
    hugging_face,
    installation,
    limits,
    nccl,
    own_errors,
    serving,
    stops,
    torch_loading,
    torch_tensors,
    torch_training,
    trainers,
)
from gpudoctor.causes.remedy import Remedy

# Well-known messages come before the remedies that go by other facts.
TABLES = (
    gpu_memory,
    nccl,
    collectives,
    limits,
    serving,
    trainers,
    installation,
    hugging_face,
    torch_training,
    torch_tensors,
    torch_loading,
    stops,
    own_errors,
)


def fixes_for(code: str) -> tuple[Remedy, ...]:
    return tuple(remedy for table in TABLES for remedy in table.FIXES.get(code, ()))
