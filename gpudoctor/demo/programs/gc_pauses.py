"""Rank 1 rebuilds a large index at each step, which keeps Python's collector busy."""

from gpudoctor.demo.programs.loop import RANK, paced_steps


def build_index(size: int) -> list[list[int]]:
    return [[] for _ in range(size)]


for _ in paced_steps():
    index = build_index(500_000 if RANK == 1 else 0)
