"""Arrange a report's ranks by node, so that the odd one shows among thousands."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple, get_args

from gpudoctor.model.report import RankGroup, RankState, Report

_MOST_RANKS_A_TILE = 64
_MOST_TILES_NUMBERED = 16
_MOST_CELLS = 32768


class RankCell(NamedTuple):
    rank: int
    state: RankState
    code: str | None


class Tile(NamedTuple):
    host: str | None
    cells: list[RankCell]

    @property
    def ranks(self) -> list[int]:
        return [cell.rank for cell in self.cells]


class Grid(NamedTuple):
    legend: dict[RankState, list[int]]  # The ranks in each state.
    numbered: list[Tile]  # Drawn large: every node of a small job, or those that stand out in a large one.
    overview: list[Tile]  # Every node of a large job, drawn small.


def state_name(state: RankState, report: Report) -> str:
    return "suspect" if (state, report.verdict) == ("culprit", "unclear") else state


def arrange(groups: Sequence[RankGroup]) -> Grid:
    legend: dict[RankState, list[int]] = {state: [] for state in get_args(RankState)}
    for group in groups:
        legend[group.state] += group.ranks
    legend = {state: ranks for state, ranks in legend.items() if ranks}
    tiles = _tiles(groups)
    small = [tile for tile in tiles if len(tile.cells) <= _MOST_RANKS_A_TILE]
    if len(small) == len(tiles) <= _MOST_TILES_NUMBERED:
        return Grid(legend, tiles, [])
    usual = max(legend, key=lambda state: len(legend[state]))
    odd = [tile for tile in small if any(cell.state != usual for cell in tile.cells)]
    odd.sort(key=lambda tile: all(cell.state != "culprit" for cell in tile.cells))
    drawable = sum(map(len, legend.values())) <= _MOST_CELLS
    return Grid(legend, odd[:_MOST_TILES_NUMBERED], tiles if drawable else [])


def _tiles(groups: Sequence[RankGroup]) -> list[Tile]:
    sizes: Counter[str | None] = Counter()
    for group in groups:
        sizes[group.host] += len(group.ranks)
    cells: dict[tuple[str | None, RankState | None], list[RankCell]] = defaultdict(list)
    for group in groups:
        # Logs often name no hosts, and a culprit must not be lost in one tile of all the ranks.
        apart = group.state if sizes[group.host] > _MOST_RANKS_A_TILE else None
        cells[group.host, apart] += (RankCell(rank, group.state, group.code) for rank in group.ranks)
    tiles = [Tile(host, sorted(members)) for (host, _), members in cells.items() if members]
    return sorted(tiles, key=lambda tile: tile.cells[0].rank)
