"""The register: every chain of the plant, with a prognosis that is kept current."""

import logging
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched, count
from typing import NamedTuple

from sqlalchemy import Connection

from service.config.asset import Asset, RegisteredChain, get_asset_key
from service.config.limits import Limits
from service.errors import USER_FACING_ERRORS, ConflictError
from service.maintenance.chain_history import ChainHistory, LinkSnapshot, build_history
from service.maintenance.importing.tables import ParsedEntry, ParsedWorkbook
from service.maintenance.prognosis import Prognosis, compute_prognosis
from service.maintenance.readings import Entry
from service.maintenance.wear_curves import Point, Source
from service.measurement.stored_survey import SurveyLinks
from service.runtime.line import Line
from service.runtime.plans import FirstLimit
from service.runtime.register.line_history import (
    build_line_history,
    describe_asset,
    list_damage,
    rescale_to_duty,
)
from service.runtime.register.line_verdict import (
    adopt_line_results,
    describe_doubt,
    find_first_limit,
)
from service.storage.database import Database
from service.storage.prognoses import PrognosisRepository
from service.storage.register import RegisterRepository, commit_write, get_next_id
from service.storage.register_schema import chain_entries
from service.storage.surveys import StoredSurvey, SurveyRepository

MAX_CHAINS = 20_000
_BATCH_SIZE = 200  # chains whose rows are read at once
_LINE_TTL_S = 60.0  # of a line's prognosis, unless the line has an event
_SECTION_PITCHES = Limits().section_pitches
_log = logging.getLogger(__name__)


class _CachedPrognosis(NamedTuple):
    key: object  # see `_get_cache_key`
    prognosis: Prognosis


class ImportOutcome(NamedTuple):
    new_entries: list[ParsedEntry]
    duplicate_count: int


def create_snapshot(survey: StoredSurvey, links: SurveyLinks) -> LinkSnapshot:
    result = survey.result
    assert result
    own_u_pct = max(result.u_pct**2 - result.shared_u_pct**2, 0) ** 0.5
    return LinkSnapshot(
        Point(
            survey.time.timestamp(),
            result.elongation_pct,
            own_u_pct,
            Source.SURVEY,
            result.shared_u_pct,
        ),
        links["mm"],
        links["u_mm"],
        links["repeat_u_mm"],
        result.numbering,
        result.loop_links is not None,
        result.damage,
    )


class Register:
    """Thread-safe. A change returns once it is committed, and the prognoses are computed."""

    def __init__(self, database: Database, lines: Sequence[Line]) -> None:
        self.lock = threading.RLock()  # callers hold it to make several calls atomic
        self.surveys = SurveyRepository(database)
        self._database = database
        self._repository = RegisterRepository(database)
        self._lines = {line.config.id: line for line in lines}
        self._chains = {chain.id: chain for chain in self._repository.list_chains()}
        self._stored_prognoses = PrognosisRepository(database)
        self._cache = {
            chain_id: _CachedPrognosis(self._chains[chain_id], prognosis)
            for chain_id, prognosis in self._stored_prognoses.load_prognoses().items()
        }
        self._attached_key: object = None
        for line in lines:
            line.set_first_limit_source(partial(self._find_first_limit, line))

    def start_warm_up(self) -> None:
        """Computes in the background the prognoses that were not stored, as after an upgrade."""

        def warm_up() -> None:
            try:
                self._refresh_cache([chain for chain in self._chains.values() if not chain.line])
            except USER_FACING_ERRORS as error:
                _log.warning("the chains' forecasts are not computed yet: %s", error)

        threading.Thread(target=warm_up, name="register", daemon=True).start()

    def list_chains(self) -> list[RegisteredChain]:
        with self.lock:
            self._attach_lines()
            return list(self._chains.values())

    def find_chain(self, chain_id: int) -> RegisteredChain | None:
        with self.lock:
            self._attach_lines()
            return self._chains.get(chain_id)

    def get_line(self, chain: RegisteredChain) -> Line | None:
        """Returns the line that watches `chain`, if it is being served."""
        line = self._lines.get(chain.line or "")
        return line if line and line.config.simulated == chain.simulated else None

    def list_prognoses(
        self, chains: Sequence[RegisteredChain]
    ) -> list[tuple[RegisteredChain, Prognosis]]:
        with self.lock:
            self._refresh_cache(chains)
            return [(chain, self._cache[chain.id].prognosis) for chain in chains]

    def get_history(self, chain: RegisteredChain) -> ChainHistory:
        return next(self._load_histories([chain]))

    def list_entries(self, chain_id: int) -> list[Entry]:
        return self._repository.list_entries([chain_id])[chain_id]

    def save_chain(self, asset: Asset, chain_id: int | None = None) -> RegisteredChain:
        """Adds `asset`, or makes it the settings of the chain `chain_id`."""
        with self.lock:
            other = self._index_by_asset().get(get_asset_key(asset.asset))
            if other and other.id != chain_id:
                raise ConflictError(f"the asset number {other.asset} is in the register already")
            if chain_id is None:
                chain = self._create_chains([asset])[0]
            else:
                chain = self._change_chain(self._chains[chain_id], asset)
            self._commit_changes([chain])
            self._attached_key = None  # a line may name this asset
            return chain

    def delete_chain(self, chain: RegisteredChain) -> None:
        with self.lock:
            if self.get_line(chain):
                raise ConflictError(
                    f"the line {chain.line} watches this chain: stop serving it first"
                )
            next_id = self._repository.get_next_chain_id()
            commit_write(
                self._database, lambda c: self._repository.delete_chain(c, chain.id, next_id)
            )
            self._chains.pop(chain.id, None)
            self.discard_prognosis(chain.id)

    def add_entry(self, chain: RegisteredChain, entry: Entry) -> Entry:
        with self.lock:
            if any(entry.identity == other.identity for other in self.list_entries(chain.id)):
                raise ConflictError(f"this entry of {entry.date} is stored already")
            entry = entry._replace(id=get_next_id(self._database, chain_entries))
            self._commit_changes([], [(chain.id, entry)])
            return entry

    def delete_entry(self, chain_id: int, entry_id: int) -> None:
        with self.lock:
            commit_write(
                self._database, lambda c: self._repository.delete_entry(c, chain_id, entry_id)
            )
            self.discard_prognosis(chain_id)

    def import_workbook(
        self, parsed: ParsedWorkbook, actor: str, should_commit: bool
    ) -> ImportOutcome:
        """Finds the entries that are new and, if `should_commit`, stores them in one transaction."""
        with self.lock:
            by_key = self._index_by_asset()
            added = self._create_chains(
                [a for key, a in parsed.new_assets.items() if key not in by_key]
            )
            by_key |= {get_asset_key(chain.asset): chain for chain in added}
            keys = {item.asset_key for item in parsed.entries}
            if not keys <= by_key.keys():
                raise ConflictError("a chain was renamed or deleted during the import: repeat it")
            seen = {
                (chain_id, entry.identity)
                for batch in batched([by_key[key].id for key in keys], _BATCH_SIZE)
                for chain_id, entries in self._repository.list_entries(batch).items()
                for entry in entries
            }
            new_entries = []
            for item in parsed.entries:
                if (identity := (by_key[item.asset_key].id, item.entry.identity)) not in seen:
                    seen.add(identity)
                    new_entries.append(item)
            if should_commit:
                ids = count(get_next_id(self._database, chain_entries))
                rows = [
                    (by_key[item.asset_key].id, item.entry._replace(id=next(ids), actor=actor))
                    for item in new_entries
                ]
                self._commit_changes(added, rows)
                self._attached_key = None
            return ImportOutcome(new_entries, len(parsed.entries) - len(new_entries))

    def discard_prognosis(self, chain_id: int) -> None:
        with self.lock:
            self._cache.pop(chain_id, None)

    def _find_first_limit(self, line: Line) -> FirstLimit | None:
        chains = [chain for chain in self.list_chains() if self.get_line(chain) is line]
        return next((find_first_limit(item) for _, item in self.list_prognoses(chains)), None)

    def _index_by_asset(self) -> dict[str, RegisteredChain]:
        return {get_asset_key(chain.asset): chain for chain in self._chains.values()}

    def _create_chains(self, assets: Collection[Asset]) -> list[RegisteredChain]:
        if len(self._chains) + len(assets) > MAX_CHAINS:
            raise ConflictError(f"the register takes up to {MAX_CHAINS:,} chains")
        return [
            RegisteredChain.model_construct(id=chain_id, **dict(asset))
            for chain_id, asset in enumerate(assets, self._repository.get_next_chain_id())
        ]

    def _change_chain(self, chain: RegisteredChain, asset: Asset) -> RegisteredChain:
        changed = chain.model_copy(update=dict(asset))
        if line := self.get_line(chain):
            fixed = describe_asset(line.config) | {"asset": chain.asset}
            if names := [name for name, value in fixed.items() if getattr(changed, name) != value]:
                raise ConflictError(f"change {names[0]} in the settings of the line {chain.line}")
        elif (changed.pitch_mm, changed.kind) != (chain.pitch_mm, chain.kind) and self._has_history(
            chain
        ):
            raise ConflictError(
                f"its history was measured on {chain.kind} chain with a pitch of "
                f"{chain.pitch_mm:g} mm: give another size a new asset number"
            )
        return changed

    def _has_history(self, chain: RegisteredChain) -> bool:
        surveys = self.surveys.list_surveys(chain=chain.id)
        is_surveyed = any(survey.state in ("queued", "done") for survey in surveys)
        return is_surveyed or bool(self.list_entries(chain.id))

    def _commit_changes(
        self, chains: Collection[RegisteredChain], entries: Collection[tuple[int, Entry]] = ()
    ) -> None:
        def write_rows(connection: Connection) -> None:
            self._repository.save_chains(connection, chains)
            self._repository.insert_entries(connection, entries)

        changed_ids = {chain.id for chain in chains} | {chain_id for chain_id, _ in entries}
        for chain_id in changed_ids:
            self.discard_prognosis(chain_id)
        commit_write(self._database, write_rows)
        self._chains |= {chain.id: chain for chain in chains}
        changed = (self._chains[chain_id] for chain_id in changed_ids)
        with suppress(*USER_FACING_ERRORS):  # the change is stored, and the next read retries
            self._refresh_cache([chain for chain in changed if not chain.line])

    def _attach_lines(self) -> None:
        """Gives each line the chain with its asset number, or else one of its own."""
        configs = [line.config for line in self._lines.values()]
        key = [(config.file.chain.asset, describe_asset(config)) for config in configs]
        if key == self._attached_key:
            return
        for line in self._lines.values():
            self._attach_line(line)
        self._attached_key = key

    def _attach_line(self, line: Line) -> None:
        config = line.config
        by_key = self._index_by_asset()
        present = next((c for c in self._chains.values() if self.get_line(c) is line), None)
        names = [config.file.chain.asset or config.id]
        # Twin strands may share a number, and a simulation must not enter a real chain's history.
        names += [f"{names[0]} ({config.id})"]
        if config.simulated:
            names = [f"{name} (simulated)" for name in names]
        for name in names:
            chain = by_key.get(get_asset_key(name))
            is_free = chain is None or (
                self.get_line(chain) in (None, line) and chain.pitch_mm == config.chain.pitch_mm
            )
            if is_free or chain is present:
                break
        else:
            name = f"{name} {max(self._chains) + 1}"
            chain = None
        changes = []
        if chain and present and chain is not present:
            changes.append(present.model_copy(update={"line": None, "simulated": False}))
        previous = chain or present or self._create_chains([Asset.model_construct(asset=name)])[0]
        values = {
            "asset": chain.asset if chain else name,
            "line": config.id,
            "simulated": config.simulated,
        }
        attached = previous.model_copy(update=describe_asset(config) | values)
        if attached != self._chains.get(attached.id):
            self._commit_changes([*changes, attached])
        if changes and not self._has_history(changes[0]):
            self.delete_chain(changes[0])

    def _get_cache_key(self, chain: RegisteredChain) -> object:
        if (line := self.get_line(chain)) is None:
            return chain
        snapshot = line.snapshot
        status = snapshot.chain
        period = time.monotonic() // _LINE_TTL_S
        events = (
            line.feed.last_event_number,
            snapshot.last_entry_id,
            status.trend_from_lap,
            describe_doubt(snapshot),
            id(snapshot.plans.time_left),
        )
        wear_pct = status.wear and round(status.wear.elongation_pct, 2)
        return chain, period, events, wear_pct, len(status.link_ids)

    def _refresh_cache(self, chains: Sequence[RegisteredChain]) -> None:
        for batch in batched(chains, _BATCH_SIZE):
            with self.lock:
                keys = {chain.id: self._get_cache_key(chain) for chain in batch}
                stale = [
                    chain
                    for chain in batch
                    if chain.id not in self._cache or self._cache[chain.id].key != keys[chain.id]
                ]
                for chain, history in zip(stale, self._load_histories(stale), strict=True):
                    prognosis = self._compute_prognosis(chain, history)
                    self._cache[chain.id] = _CachedPrognosis(keys[chain.id], prognosis)
                # A line's laps outdate its prognosis, and the caller's chain may have changed.
                self._stored_prognoses.submit_prognoses(
                    {
                        chain.id: self._cache[chain.id].prognosis
                        for chain in stale
                        if not chain.line and chain == self._chains.get(chain.id)
                    }
                )

    def _compute_prognosis(self, chain: RegisteredChain, history: ChainHistory) -> Prognosis:
        if (line := self.get_line(chain)) is None:
            prognosis = compute_prognosis(chain, history, _SECTION_PITCHES)
            if chain.line:
                prognosis.doubt = (
                    f"its line {chain.line} is not being served, so its laps are left out"
                )
            return prognosis
        snapshot = line.snapshot
        section_pitches = snapshot.config.file.limits.section_pitches
        prognosis = compute_prognosis(chain, rescale_to_duty(history, line), section_pitches)
        prognosis.damage += list_damage(snapshot)
        prognosis.doubt = describe_doubt(snapshot)
        if history.points and history.points[-1].source == Source.LAP:
            adopt_line_results(prognosis, snapshot)
        return prognosis

    def _load_histories(self, chains: Sequence[RegisteredChain]) -> Iterator[ChainHistory]:
        if not chains:
            return
        ids = [chain.id for chain in chains]
        entries = self._repository.list_entries(ids)
        results = self.surveys.list_results(ids)
        for chain in chains:
            snapshots = [create_snapshot(*result) for result in results[chain.id]]
            if line := self.get_line(chain):
                yield build_line_history(line, entries[chain.id], snapshots)
            else:
                yield build_history(entries[chain.id], snapshots)
