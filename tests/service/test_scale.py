"""Several lines, several stations, PostgreSQL and the detection pool."""

import os
import signal
from contextlib import suppress

import httpx
import numpy as np
import pytest

from service.errors import InputError
from service.runtime.worker.pool import PoolDetector
from tests.support.images import write_line_variant
from tests.support.ray_pool import run_ray_pool
from tests.support.serving import (
    TIMEOUT_S,
    TOKEN,
    find_free_port,
    run_service,
    serve_line,
    wait_until,
)

pytestmark = pytest.mark.live


@pytest.fixture(scope="module")
def serve_recording(recording, tmp_path_factory):
    """A function that serves `recording` to its end, and returns the results without their times."""
    unpaced_file = write_line_variant(recording / "line.toml", "unpaced", "fps = 10", "fps = 1000")

    def collect_results(tables="", env=None):
        file = write_line_variant(
            unpaced_file, "compared", new=f"[limits]\njoint_pct = 1.0\n{tables}"
        )
        with serve_line(file, tmp_path_factory.mktemp("data"), env=env) as service:
            wait_until(lambda: service.get_state()["worker"]["frames"] == 60)
            wait_until(lambda: service.get("laps")["items"])
            results = {path: service.get(path) for path in ("links", "survey", "replacements")}
            for path in "laps", "links/3/history":
                results[path] = [
                    item | dict.fromkeys(["time", "run_h", "distance_m", "weights"])
                    for item in service.get(path)["items"]
                ]
            results["pins"] = service.get("latest")["pins"]
            # A slow machine raises `cannot_see` faults, which must not shift the compared IDs.
            fault_ids = [alarm["id"] for alarm in service.list_alarms(kind="cannot_see")]
            results["alarms"] = [
                (
                    alarm["id"] - sum(fault_id < alarm["id"] for fault_id in fault_ids),
                    alarm["message"],
                )
                for alarm in service.list_alarms(kind="joint_wear")
            ]
        return results

    return collect_results


@pytest.fixture(scope="module")
def embedded_results(serve_recording):
    results = serve_recording()
    assert all(results.values())
    return results


def test_postgresql_gives_the_same_results_as_sqlite(serve_recording, embedded_results, postgresql):
    assert serve_recording(env=postgresql.create_database()) == embedded_results


def is_detecting(url):
    with suppress(InputError):
        return len(PoolDetector([url])(np.zeros((1024, 1024), np.uint8))) == 0
    return False


def test_pool_gives_the_same_results_as_the_local_detector_and_survives_a_node_failure(
    serve_recording, embedded_results, worn_line, tmp_path, monkeypatch
):
    monkeypatch.setenv("PINPITCH_POOL_TOKEN", "a-secret-for-the-pool")
    with run_ray_pool(tmp_path) as (urls, kill_node):
        assert httpx.post(urls[1], trust_env=False, timeout=TIMEOUT_S).status_code == 401
        # A node's first request is slow, and a timeout would cost the comparison a frame.
        wait_until(lambda: all(map(is_detecting, urls)))
        table = f"[model]\npool = {urls}\n"
        assert serve_recording(table) == embedded_results
        with serve_line(
            write_line_variant(worn_line, "pooled", new=table), tmp_path / "data"
        ) as service:
            service.wait_for_signals(ok=1)
            assert service.get_state()["worker"]["runtime"] == "pool"
            kill_node()
            with pytest.raises(httpx.TransportError):
                wait_until(lambda: not httpx.post(urls[1], trust_env=False, timeout=TIMEOUT_S))
            service.wait_for_frames(61)
            assert service.wait_for_signals(ok=1)["elongation_bp"] == pytest.approx(170, abs=8)


def test_eight_lines_are_independent_and_a_second_station_lists_them(worn_line, tmp_path):
    slow_file = write_line_variant(worn_line, "slow", "fps = 30", "fps = 1.5")
    limits = "warning_pct = 2.5\nalarm_pct = 3\n"
    files = [write_line_variant(slow_file, f"belt-{index}", new=limits) for index in range(8)]
    line_ids = [file.stem for file in files]
    options = [argument for file in files for argument in ("--config", file)]
    with run_service("serve", *options, "--data", tmp_path / "data", line="belt-0") as service:

        def get_lines():
            return {
                line["id"]: line for line in service.get(f"{service.url}/api/v1/lines")["items"]
            }

        for line_id in line_ids:
            wait_until(lambda line_id=line_id: get_lines()[line_id]["state"] == "ok")

        def is_ok_while_first_line_hangs(line_id):
            lines = get_lines()
            if pid := lines["belt-0"]["worker"]["pid"]:  # replacement workers are stopped too
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP)
            return (lines["belt-0"]["state"], lines[line_id]["state"]) == ("fault", "ok")

        for line_id in line_ids[1:]:
            wait_until(lambda line_id=line_id: is_ok_while_first_line_hangs(line_id))

        (tmp_path / "hall-token").write_text(TOKEN)
        plant_file = tmp_path / "plant.toml"
        plant_file.write_text(
            f'[stations.hall]\nurl = "{service.url}"\ntoken_file = "hall-token"\n'
            f'[stations.yard]\nurl = "http://127.0.0.1:{find_free_port()}"\n'
        )
        with run_service(
            "serve", "--plant", plant_file, "--data", tmp_path / "hub", line="none"
        ) as hub:

            def get_stations_once_connected():
                stations = hub.get(f"{hub.url}/api/v1/stations")["items"]
                return stations[0]["lines"] and stations

            hall, yard = wait_until(get_stations_once_connected)
        assert [line["id"] for line in hall["lines"]] == line_ids
        assert (yard["problem"], yard["lines"]) == ("it does not answer", [])
