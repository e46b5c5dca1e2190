import os
from pathlib import Path

from service.config.calibration import load_calibration, save_calibration

STORED = Path(__file__).parents[2] / "support/stored"


def test_save_calibration_syncs_the_file_before_the_rename_and_the_directory_after_it(
    tmp_path, monkeypatch
):
    path = tmp_path / "line.calibration.json"
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists()))
    )
    save_calibration(path, load_calibration(STORED / path.name))
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
