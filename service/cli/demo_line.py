"""The line that `demo` serves and `simulate` records."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from camera.calibration import Calibration
from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import add_head_offsets, compute_true_spacings
from service.cli.scenario import Scenario
from service.config.calibration import save_calibration
from service.config.chain import ChainKind
from service.config.line import LineConfig
from service.errors import SetupError

_DEFAULT_SCENARIO = Scenario()
_TOP_SPEED_FACTOR = 1.25  # the simulated speed varies about its mean by less
_DEMO_FPS = 5
_DEMO_WEAR_SHARE = 0.575  # of the chain's alarm limit
_HISTORY_DAYS = 210
_DAILY_RUN_S = 16 * 3600.0


def create_simulated_camera(
    size: int, pitch_mm: float, pitches_in_view: float = Scenario.pitches_in_view
) -> Calibration:
    px_per_mm = size / (pitches_in_view * pitch_mm)
    return create_virtual_camera(
        (size, size), 0.71 * size, px_per_mm, 0.05, 0.2 + 0.08j, 0.11j * size, 0.05
    )


def write_line_file(
    directory: Path,
    name: str,
    size: int,
    kind: ChainKind,
    links: int,
    tables: str,
    scenario: Scenario = _DEFAULT_SCENARIO,
) -> Path:
    """Writes a line's file and calibration. The TOML `tables` are appended to the file."""
    pitch_mm = scenario.chain.pitch_mm
    camera = create_simulated_camera(size, pitch_mm, scenario.pitches_in_view)
    save_calibration(directory / f"{name}.calibration.json", camera)
    chain_keys = {
        "name": scenario.chain_name,
        "kind": kind,
        "pitch_mm": pitch_mm,
        "pin_diameter_mm": scenario.pin_diameter_mm,
        "links": links,
        "max_speed_mm_s": _TOP_SPEED_FACTOR * (scenario.speed_mm_s or 0),
    }
    chain_table = "".join(
        f"{key} = {json.dumps(value)}\n" for key, value in chain_keys.items() if value
    )
    file = directory / f"{name}.toml"
    file.write_text(
        f'[chain]\n{chain_table}\n[calibration]\nfile = "{name}.calibration.json"\n\n{tables}'
    )
    return file


def write_demo_line(directory: Path, scenario: Scenario = _DEFAULT_SCENARIO) -> Path:
    chain = scenario.chain
    if (move_pitches := scenario.compute_move_pitches(_DEMO_FPS)) > scenario.max_move_pitches:
        max_speed_mm_s = scenario.max_move_pitches * chain.pitch_mm * _DEMO_FPS
        raise SetupError(
            f"the demo renders {_DEMO_FPS} frames a second, so with {scenario.pitches_in_view:g} "
            f"pitches in view --speed must be at most {int(max_speed_mm_s)} mm/s"
        )
    tables = (
        f'[camera]\nsource = "simulator"\nfps = {_DEMO_FPS}\n\n[simulator]\nseed = 2\n'
        f"elongation_pct = {_DEMO_WEAR_SHARE * chain.alarm_pct:g}\nwear_pct_per_min = 0.01\n"
        f"joint_opens_after_s = 30\npitches_per_frame = {move_pitches}\n"
    )
    side_px = scenario.choose_side_px()
    return write_line_file(directory, "demo", side_px, chain.kind, 40, tables, scenario)


def write_demo_history(line: LineConfig, data_directory: Path) -> None:
    """Stores one synthetic lap for each of the last `_HISTORY_DAYS` days."""
    from service.geometry.sway import WINDOW_PITCHES
    from service.inspection.config import InspectionConfig
    from service.runtime.history import SYSTEM_ACTOR, HistoryWriter, summarize_links
    from service.runtime.worker.sources import create_loop_config
    from service.storage.store import open_store
    from service.tracking.survey import WearEstimate
    from service.tracking.update import Lap

    loop = create_loop_config(line)
    pitch_mm = line.chain.pitch_mm
    new_mm, spacings_mm = (
        add_head_offsets(loop, compute_true_spacings(replace(loop, elongation_pct=pct), 0))
        for pct in (0.0, loop.elongation_pct)
    )
    # A line stores lengths relative to the outer links.
    factor = pitch_mm / float(new_mm[::2].mean()) if loop.kind == "roller" else 1.0
    speed_mm_s = line.file.simulator.pitches_per_frame * pitch_mm * _DEMO_FPS
    rng = np.random.default_rng(0)
    with open_store(data_directory) as store:
        history = HistoryWriter(line, store)
        checkpoint = history.checkpoint
        checkpoint.adapt_to_config(InspectionConfig.from_line(line))
        chain_map = checkpoint.chain_map
        chain_map.is_complete = True
        for day in range(1, _HISTORY_DAYS + 1):
            wear_fraction = 0.15 * (1 - np.exp(-day / 10)) + 0.85 * day / _HISTORY_DAYS
            chain_map.current_values["mm"] = factor * (
                new_mm
                + wear_fraction * (spacings_mm - new_mm)
                + rng.normal(0, 0.0003 * pitch_mm, len(spacings_mm))
            )
            chain_map.current_values["u_mm"] = 0.001 * pitch_mm
            chain_map.current_values["samples"] = 20
            lap = chain_map.end_lap()
            whole = summarize_links(lap, line, 0.0).total
            assert whole is not None
            checkpoint.wear.last_lap = WearEstimate(whole.elongation_pct, whole.u_pct)
            checkpoint.wear.peak_pct = whole.elongation_pct
            checkpoint.wear.baseline_pct = (100 + whole.elongation_pct) * (1 - 1 / factor)
            true_pct = whole.elongation_pct - checkpoint.wear.baseline_pct
            checkpoint.usage.run_s = day * _DAILY_RUN_S
            checkpoint.usage.distance_mm = day * _DAILY_RUN_S * speed_mm_s
            end_time = datetime.now(UTC) - timedelta(days=_HISTORY_DAYS - day, hours=1)
            history.write_lap(
                Lap(chain_map.ids, lap), WearEstimate(true_pct, whole.u_pct), end_time
            )
        checkpoint.scale.outer_links.correction_pct = 100 * (factor - 1)
        checkpoint.scale.outer_links.correction_pitches = WINDOW_PITCHES * (loop.kind == "roller")
        history.write_audit_entry(
            SYSTEM_ACTOR, "new_chain", f"the {_HISTORY_DAYS} days before this are simulated history"
        )
