"""On a machine with several memory nodes, each node's threads are a team with its own rows of weights."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from halfbyte.model.layout import ROW_MULTIPLE, round_up


class Team(NamedTuple):
    threads: int
    cpus: frozenset[int] = frozenset()  # where they keep to; with none, anywhere


def form_teams(threads: int, nodes: Sequence[frozenset[int]]) -> list[Team]:
    """Share the threads among the nodes by their numbers of CPUs."""
    counts = map(len, _divide(threads, [len(cpus) for cpus in nodes]))
    teams = [Team(count, cpus) for count, cpus in zip(counts, nodes, strict=True) if count]
    return teams if len(teams) > 1 else [Team(threads)]


def share_rows(rows: int, teams: Sequence[Team]) -> list[range]:
    """Each team's rows of a matrix, in whole chunks. A small matrix leaves some teams none."""
    chunks = _divide(round_up(rows, ROW_MULTIPLE) // ROW_MULTIPLE, [team.threads for team in teams])
    return [range(rows)[own.start * ROW_MULTIPLE : own.stop * ROW_MULTIPLE] for own in chunks]


def _divide(count: int, proportions: list[int]) -> list[range]:
    ends = [count * reached // sum(proportions) for reached in accumulate(proportions)]
    return [range(first, end) for first, end in pairwise([0, *ends])]
