"""A job's speed on one screen: the loss, each rank's shares, the lines behind it, and the next step."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace
from rich.text import Text

from gpudoctor.model.slowness import HotSpot, RankShares, SlowReport
from gpudoctor.model.wording import percent, ranges, rank_list, seconds_text
from gpudoctor.render.file_names import short_file_name
from gpudoctor.render.report import print_report
from gpudoctor.render.terminal import Screen, plain

_STYLES = {"slow": "bold red", "unclear": "bold yellow", "fine": "bold green"}
_BAR_WIDTH = 24
_MOST_ROWS = 8
_ALIKE = 0.08  # Ranks whose shares differ by less have one row.
_MOST_GAPS = 6


class Row(NamedTuple):
    """Ranks that spend their time alike, with their mean shares."""

    ranks: list[int]
    is_culprit: bool
    input: float | None
    other: float | None
    collective: float | None
    last: float | None  # How often one of them was last.


def print_slow_report(screen: Screen, report: SlowReport) -> None:
    if report.verdict == "hung" or report.state == "absent":
        print_report(screen, replace(report, other_jobs=[]))
    else:
        _print_job(screen, report)
    for other in report.other_jobs:
        screen.print()
        print_slow_report(screen, other)


def step_text(report: SlowReport) -> str | None:
    """The step time, and what it would be without the loss."""
    parts = [f"a step takes {seconds_text(report.step_seconds)}"] if report.step_seconds else []
    if report.cause and report.lost_share is not None:
        if report.step_seconds:
            parts[0] += (
                f", and would take {seconds_text(report.step_seconds * (1 - report.lost_share))} without this"
            )
        margin = report.lost_share_margin or 0.0
        low, high = max(0.0, report.lost_share - margin), min(1.0, report.lost_share + margin)
        parts.append(f"the loss is between {percent(low)} and {percent(high)}")
    return "; ".join(parts) or None


def spot_place(spot: HotSpot) -> str:
    return f"{short_file_name(spot.file)}{f':{spot.line}' if spot.line else ''} {spot.function}"


def spot_owner(spot: HotSpot) -> str:
    return f"the workers of {rank_list(spot.ranks)}" if spot.in_workers else rank_list(spot.ranks)


def rank_rows(report: SlowReport, most: int = _MOST_ROWS) -> list[Row]:
    """At most `most` rows. A culprit never shares one with a rank that is not."""
    culprits, tolerance = set(report.culprit_ranks), _ALIKE
    groups = [[one] for one in report.ranks]
    while len(groups) > most:
        groups = _grouped(report.ranks, culprits, tolerance)
        tolerance *= 2
    return [_row(group, group[0].rank in culprits) for group in groups]


def _grouped(ranks: Sequence[RankShares], culprits: set[int], tolerance: float) -> list[list[RankShares]]:
    groups: list[list[RankShares]] = []
    for one in ranks:
        alike = (group for group in groups if _are_alike(group[0], one, culprits, tolerance))
        if group := next(alike, None):
            group.append(one)
        else:
            groups.append([one])
    return groups


def _are_alike(one: RankShares, other: RankShares, culprits: set[int], tolerance: float) -> bool:
    if (one.rank in culprits) != (other.rank in culprits) or (one.input is None) != (other.input is None):
        return False
    pairs = (one.input, other.input), (one.collective, other.collective)
    return all(abs((first or 0.0) - (second or 0.0)) <= tolerance for first, second in pairs)


def _row(group: list[RankShares], is_culprit: bool) -> Row:
    def mean(shares: list[float | None]) -> float | None:
        return None if None in shares else fmean(share or 0.0 for share in shares)

    lasts = [one.last for one in group if one.last is not None]
    return Row(
        ranks=[one.rank for one in group],
        is_culprit=is_culprit,
        input=mean([one.input for one in group]),
        other=mean([one.other for one in group]),
        collective=mean([one.collective for one in group]),
        last=sum(lasts) if lasts else None,
    )


def _print_job(screen: Screen, report: SlowReport) -> None:
    suspect = "suspect: " if report.verdict == "unclear" and report.cause else ""
    screen.hanging(
        Text.assemble((report.verdict.upper(), _STYLES[report.verdict]), "  "),
        Text.assemble(
            plain(suspect + report.headline, "bold"),
            plain(f"  [{report.cause}]" if report.cause else "", "dim"),
        ),
    )
    if step := step_text(report):
        screen.hanging(Text("  "), plain(step))
    if report.ranks:
        screen.print()
        _print_table(screen, rank_rows(report))
    if report.hot_spots:
        screen.print()
    for spot in report.hot_spots:
        where = Text.assemble(plain(spot_place(spot), "cyan"), plain(f"  in {spot_owner(spot)}"))
        screen.hanging(Text(f"  {percent(spot.share):>4}  ", "bold"), where)
        if spot.source:
            screen.hanging(Text(" " * 10), plain(spot.source, "italic"))
    screen.print()
    screen.labelled("Job", filter(None, [report.job]))
    for finding in report.findings[:1]:
        screen.details(finding)
    screen.labelled("Also", [f"{finding.summary}  [{finding.code}]" for finding in report.findings[1:]])
    screen.gaps(report.gaps[:_MOST_GAPS])
    if hidden := len(report.gaps[_MOST_GAPS:]):
        screen.labelled("", [f"and {hidden} more; --json lists them all"], "dim")


def _print_table(screen: Screen, rows: list[Row]) -> None:
    names = [ranges(row.ranks, 4) for row in rows]
    width = max(len("rank"), *map(len, names))
    columns = [
        name
        for name in ("input", "other", "collective", "last")
        if any(getattr(row, name) is not None for row in rows)
    ]
    screen.print(
        Text(f"  {'rank':{width}}" + "".join(f"  {name:>5}" for name in columns), "dim"), soft_wrap=True
    )
    for name, row in zip(names, rows, strict=True):
        cells = ((column, getattr(row, column)) for column in columns)
        text = "".join(
            f"  {'-' if share is None else percent(share):>{max(5, len(column))}}" for column, share in cells
        )
        screen.print(
            Text(f"  {name:{width}}{text}", "bold" if row.is_culprit else ""),
            _bar(row),
            sep="",
            soft_wrap=True,
        )


def _bar(row: Row) -> Text:
    """`i` for input, `#` for other work, and `.` for collectives."""
    if row.input is None or row.other is None:
        return Text()
    loading, working = round(_BAR_WIDTH * row.input), round(_BAR_WIDTH * (row.input + row.other))
    parts = (
        ("i" * loading, "yellow"),
        ("#" * (working - loading), "cyan"),
        ("." * (_BAR_WIDTH - working), "dim"),
    )
    return Text.assemble("  ", *parts)
