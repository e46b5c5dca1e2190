"""Validates and applies changes of a running line's settings and calibration.

These functions run on the caller's thread, since they wait for files and for the worker.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from sqlalchemy import Connection

from camera.calibration import Calibration
from service.calibration.trial import Trial
from service.config.calibration import save_calibration
from service.config.changes import SettingChange
from service.config.documents import InvalidValuesError
from service.config.editing import Changes, save_changes
from service.config.line import LineConfig
from service.config.served_lines import reload_line, require_twin
from service.errors import USER_FACING_ERRORS, ConflictError, InputError
from service.inspection.config import InspectionConfig
from service.inspection.withdrawal import Withdrawal
from service.runtime.command_queue import UnconfirmedError
from service.runtime.history import Stored
from service.runtime.line import Line
from service.runtime.runner import LineRunner
from service.runtime.transactions import lock_state
from service.runtime.work_log import write_withdrawal
from service.runtime.worker.requests import TrialRequest
from service.runtime.worker.run_request import RunRequest
from service.runtime.worker.sources import check_line
from service.storage.records import AuditEntry


def check_settings(line: Line, changes: Changes) -> LineConfig:
    """Returns the config of the line's file with `changes`, or raises if it cannot be applied."""
    with _hide_directory(line):
        config = reload_line(line.config, changes)
        if config.simulated != line.config.simulated:
            raise ConflictError("to change between a camera and a simulation, restart the service")
        check_line(config)
        require_twin(config, line.served_line_ids)
        return config


def update_settings(line: Line, changes: Changes, actor: str) -> list[SettingChange]:
    """Writes `changes` to the line's file, and applies that file with any other edits in it."""
    with line.config_lock:
        previous = line.config
        config = check_settings(line, changes)
        if config.calibration_id != previous.calibration_id and not config.should_restart_worker(
            previous
        ):
            _check_trial(run_trial(line, config), require_good=False)
        if changes:
            assert config.path
            with _hide_directory(line):
                save_changes(config.path, changes)
        return line.apply_config(config, actor)


def reload_files(line: Line, actor: str) -> list[SettingChange]:
    try:
        return update_settings(line, {}, actor)
    except UnconfirmedError:  # the new settings were accepted
        raise
    except USER_FACING_ERRORS as error:
        line.write_audit_entry(actor, "reload_refused", f"{error}; the former settings go on")
        raise


def select_run(line: Line, pixel: tuple[float, float] | None, actor: str) -> Stored[AuditEntry]:
    """Selects the run through `pixel` (x, y) for measuring. None clears the selection."""
    detail = "no run is chosen, so only one may be in view"
    changes = {"chain.run_px": pixel and list(map(int, pixel))}
    if pixel:
        x, y = pixel
        width, height = line.config.calibration.image_size
        if not (0 <= x < width and 0 <= y < height):
            raise InputError(f"pixel {x:g}, {y:g} is outside the image of {width} x {height}")
        has_run = line.send_request(RunRequest(check_settings(line, changes)))
        if has_run is None:
            raise ConflictError("the run cannot be checked, because no frames are coming")
        if not has_run:
            raise ConflictError("no run of chain is seen there: choose a pin of the taut run")
        detail = f"the run at pixel {int(x)}, {int(y)} is measured"
    update_settings(line, changes, actor)
    return line.write_audit_entry(actor, "run_chosen" if pixel else "run_cleared", detail)


def run_trial(line: Line, config: LineConfig) -> Trial:
    """Tests the calibration of `config` on the worker's recent frames. Raises on a timeout."""
    if config.calibrated is None:
        return Trial(verdict="wrong", reason="it is empty")
    if (trial := line.send_request(TrialRequest(config))) is None:
        raise ConflictError("the calibration cannot be tried: the line's worker does not answer")
    return trial


def apply_calibration(
    line: Line, calibration: Calibration, actor: str, force: bool
) -> Stored[Trial]:
    """Requires the verdict `good`; with `force` or an uncalibrated line, any except `wrong`."""
    with line.config_lock:
        config, trial = _save_if_accepted(line, calibration, force)
        line.apply_config(config, actor)
        _, stored = line.write_audit_entry(actor, "calibrated", f"{calibration.id}: {trial.reason}")
        return trial, stored


def revert_calibration(
    line: Line, calibration_id: str | None, actor: str
) -> Stored[tuple[str, Trial]]:
    """Goes back to a calibration, by default the one before, and withdraws those used since.

    Returns its ID and its trial.
    """
    with line.config_lock, lock_state(line):
        periods = line.calibrations.list_periods()
        successors = {earlier.calibration_id: later for earlier, later in pairwise(periods)}
        if not successors:
            raise ConflictError("there is no earlier calibration")
        calibration_id = calibration_id or periods[-2].calibration_id
        calibration = line.calibrations.find_calibration(calibration_id)
        if calibration is None or (first := successors.get(calibration_id)) is None:
            raise ConflictError(f"calibration {calibration_id!r} is none of the earlier ones")
        log = line.work_states.load_log(first.entry_id) if first.entry_id else []
        withdrawal = Withdrawal(log, InspectionConfig.from_line(line.config)) if log else None
        config, trial = _save_if_accepted(line, calibration, force=True)
        line.apply_config(
            config, actor, partial(_withdraw_calibrations, first.id, withdrawal, config)
        )
        detail = f"{calibration_id}: {trial.reason}; the calibrations since are withdrawn"
        _, stored = line.write_audit_entry(actor, "calibrated", detail)
        return (calibration_id, trial), stored


@contextmanager
def _hide_directory(line: Line) -> Iterator[None]:
    """Makes the paths in an error's message relative to the line's file, as its author wrote them."""
    try:
        yield
    except InvalidValuesError as error:
        raise InvalidValuesError(Path(error.path.name), error.problems, error.details) from error
    except USER_FACING_ERRORS as error:
        assert line.config.path
        raise type(error)(str(error).replace(f"{line.config.path.parent}{os.sep}", "")) from error


def _withdraw_calibrations(
    first_period_id: int, withdrawal: Withdrawal | None, config: LineConfig, runner: LineRunner
) -> None:
    """`withdrawal` is None for a change that an earlier release made. The line then just adapts."""
    history = runner.history
    if withdrawal:
        runner.withdraw_calibrations(withdrawal, config)

    def write_rows(connection: Connection) -> None:
        history.calibrations.withdraw_periods(connection, first_period_id)
        if withdrawal:
            write_withdrawal(history, withdrawal, connection)

    history.save_checkpoint(write_rows)


def _save_if_accepted(
    line: Line, calibration: Calibration, force: bool
) -> tuple[LineConfig, Trial]:
    config = replace(line.config, calibrated=calibration)
    trial = run_trial(line, config)
    _check_trial(trial, require_good=not force and line.config.calibrated is not None)
    file = config.file.calibration.file
    try:
        save_calibration(file, calibration)
    except OSError as error:
        raise ConflictError(f"{file.name} cannot be written: {error.strerror}") from error
    return config, trial


def _check_trial(trial: Trial, require_good: bool) -> None:
    if trial.verdict == "wrong" or (require_good and trial.verdict != "good"):
        raise ConflictError(f"the calibration is not taken, because {trial.reason}")
