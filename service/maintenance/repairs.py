"""Plans a repair from the links to replace, and checks it once the new links have been measured."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from service.config.chain import Chain
from service.config.wording import join_words
from service.geometry.types import Bools, Floats
from service.tracking.chain_map import ChainMap

_MAX_GOOD_LINKS = 6  # between two worn ones: replacing them is less work than two more cuts
_WHOLE_CHAIN_SHARE = 0.5
_MIN_ALTERNATION_PITCHES = 0.001  # of a pitch, by which inner links are longer than outer ones
_PAIRS_COMPARED = np.arange(-5, 6)
_AS_NEW_PCT = 0.6  # a link's length; sway and a head off its axis take up most of this


@dataclass(frozen=True)
class Cut:
    """A piece of `links` links, starting at link `first`, that is taken out whole."""

    first: int
    links: int

    def list_links(self, link_count: int) -> list[int]:
        return [(self.first + step) % link_count for step in range(self.links)]


class RepairOutcome(NamedTuple):
    entry_id: int  # of the repair
    action: str  # of the outcome's audit entry
    detail: str


def plan_cuts(
    worn: Collection[int], outer: Collection[int], mm: Floats, chain: Chain
) -> list[Cut] | None:
    """Returns the fewest pieces that hold the `worn` links, or None if a new chain is better.

    Roller chain is opened at outer links, and an inner link's worn pins are in those beside it, so
    each piece begins and ends with one. `outer` lists links that are known to be outer links.
    """
    link_count = len(mm)
    is_removed = np.zeros(link_count, bool)
    for link in worn:
        inner = chain.kind == "roller" and link not in outer and not _is_outer(link, mm, chain)
        is_removed[np.arange(link - inner, link + inner + 1) % link_count] = True
    for gap in _find_runs(~is_removed):
        is_removed[gap.list_links(link_count)] = (
            gap.links <= _MAX_GOOD_LINKS and gap.links < link_count
        )
    return None if link_count and is_removed.mean() > _WHOLE_CHAIN_SHARE else _find_runs(is_removed)


def check_repairs(
    awaited: dict[int, list[int]], chain_map: ChainMap, chain: Chain, baseline_pct: float
) -> list[RepairOutcome]:
    """Removes from `awaited` each repair whose new links have all been measured."""
    outcomes = []
    for entry_id, link_ids in list(awaited.items()):
        is_new = np.isin(chain_map.ids, link_ids)
        numbers = np.flatnonzero(is_new)
        new = chain_map.get_latest_values(numbers)
        if not new["samples"].all():
            continue
        del awaited[entry_id]
        least_mm: Floats = new["mm"] - new["u_mm"]
        # Relative to its outer links, a new chain's inner ones are long by twice the shortfall.
        new_pct = baseline_pct * (2 if chain.kind == "roller" else 1)
        if (least_mm > chain.pitch_mm * (1 + (new_pct + _AS_NEW_PCT) / 100)).any():
            pct = 100 * (new["mm"].max() / chain.pitch_mm - 1) - new_pct
            detail = f"link {numbers[new['mm'].argmax()]} is recorded as new, but {pct:.1f} % long"
            outcomes.append(RepairOutcome(entry_id, "repair_doubted", detail))
        elif len(new):  # else they have been replaced again
            names = _name_links(is_new)
            detail = f"link {names} measures" if len(new) == 1 else f"links {names} measure"
            detail += " as new"
            outcomes.append(RepairOutcome(entry_id, "repair_confirmed", detail))
    return outcomes


def _name_links(marked: Bools) -> str:
    """Returns the numbers of the marked links, such as "3 to 5 and 9"."""
    runs = _find_runs(marked) or [Cut(0, len(marked))]
    ends = [(run.first, run.list_links(len(marked))[-1]) for run in runs]
    return join_words(
        [f"{first} to {last}" if last != first else str(first) for first, last in ends]
    )


def _is_outer(link: int, mm: Floats, chain: Chain) -> bool:
    """Decides by the neighbours' lengths. Where those do not alternate, it returns False."""
    own, others = (mm.take(link + 2 * _PAIRS_COMPARED + step, mode="wrap") for step in (0, 1))
    longer = (others - own)[np.isfinite(others - own)]
    return bool(len(longer) and np.median(longer) > _MIN_ALTERNATION_PITCHES * chain.pitch_mm)


def _find_runs(marked: Bools) -> list[Cut]:
    """Returns the runs of marked links round the loop; none if all are marked."""
    firsts = np.flatnonzero(marked & ~np.roll(marked, 1))
    ends = np.flatnonzero(~marked & np.roll(marked, 1))
    ends = np.roll(ends, -1) if len(ends) and ends[0] < firsts[0] else ends
    return [Cut(int(a), int((b - a) % len(marked))) for a, b in zip(firsts, ends, strict=True)]
