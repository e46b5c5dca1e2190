"""The state that a line keeps across restarts, besides its alarms and laps.

Each component has one owner, which the pipeline hands it to. `service.storage.checkpoints` defines
the stored form, so attributes can be renamed freely.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from service.inspection.config import InspectionConfig
from service.maintenance.usage import UsageState
from service.rules.chain_scale import ScaleState
from service.rules.chain_wear import WearState
from service.rules.coverage import CoverageState
from service.rules.frame_validator import ViewState
from service.rules.surface_damage import SurfaceState
from service.rules.watchdog import WatchdogState
from service.tracking.chain_map import ChainMap
from service.tracking.link_sequence import LinkSequence

_MAX_ARCHIVED_MAPS = 3


@dataclass
class MapState:
    current: ChainMap = field(default_factory=ChainMap)
    first_lap: list[LinkSequence] = field(default_factory=list)  # until the loop's length is known
    stated_links: int = 0  # `chain.links` when last read; removed links make the map shorter
    archived: dict[int, ChainMap] = field(default_factory=dict)  # by an earlier `chain.links`

    def set_stated_links(self, link_count: int) -> None:
        """Starts a new map if `link_count` contradicts the current one.

        The count may be a typing error, so the current map is archived in case its count returns.
        A length that the chain itself has confirmed outranks a typed one.
        """
        previous = self.current
        is_outranked = previous.is_length_confirmed and link_count not in self.archived
        if link_count not in (self.stated_links, len(previous)) and not is_outranked:
            if link_count in self.archived:
                self.current = replace(self.archived.pop(link_count), next_id=previous.next_id)
            else:
                self.current = replace(previous)
                self.current.reset_links(link_count)
            if previous.has_readings:
                entries = [*self.archived.items(), (self.stated_links, previous)]
                self.archived = dict(entries[-_MAX_ARCHIVED_MAPS:])
        self.stated_links = link_count

    def reset_orientation(self) -> None:
        """Discards what is expressed in the calibration's axes."""
        self.first_lap = []
        for chain_map in self.current, *self.archived.values():
            chain_map.direction = chain_map.index_position = None


@dataclass
class InspectionState:
    maps: MapState = field(default_factory=MapState)
    wear: WearState = field(default_factory=WearState)
    scale: ScaleState = field(default_factory=ScaleState)
    view: ViewState = field(default_factory=ViewState)
    surface: SurfaceState = field(default_factory=SurfaceState)
    usage: UsageState = field(default_factory=UsageState)
    settings: dict[str, Any] | None = None  # with which the line last ran
    coverage: CoverageState = field(default_factory=CoverageState)
    watchdog: WatchdogState = field(default_factory=WatchdogState)

    @property
    def chain_map(self) -> ChainMap:
        return self.maps.current

    def adapt_to_config(self, config: InspectionConfig) -> None:
        """Discards what a change of the line's file or of the calibration has invalidated."""
        chain = config.chain
        wear = self.wear
        self.maps.set_stated_links(chain.links or 0)
        if self.view.pose != config.pose:
            self.view = ViewState(pose=config.pose, run_px=self.view.run_px)
            self.maps.reset_orientation()
            self.scale.start_new_calibration()
        if self.view.run_px != config.run_px:  # a check of one run says nothing of another
            self.view = replace(self.view, run_px=config.run_px, home=None)
            self.wear = wear = replace(wear, is_verified=False, laps_pct=[])
            self.scale.checks = {}
        chain_type: list[str | float] = [chain.kind, chain.pitch_mm]
        if wear.chain_type not in (None, chain_type):
            self.wear = WearState(trend_from_lap=wear.trend_from_lap)
            self.scale = ScaleState()
        self.wear.chain_type = chain_type

    def carry_over(self, later: "InspectionState") -> None:
        """Takes from a `later` state what a rollback to this one must keep."""
        self.chain_map.next_id = later.chain_map.next_id
        self.settings = later.settings
        if self.usage.chain_number == later.usage.chain_number:
            self.usage.run_s = self.usage.distance_mm = 0.0  # `later` has counted these too
        self.usage.add_travel(later.usage.run_s, later.usage.distance_mm)
