"""`pinpitch record` and `pinpitch replay`."""

import os
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from typer import Argument, Exit, Option

from service.cli.options import (
    JsonOption,
    LineDataOption,
    WeightsOption,
    get_default_data_directory,
    print_error,
)
from service.errors import ConflictError, SetupError

_FIRST_FRAME_TIMEOUT_S = 15.0


def record(
    out: Annotated[Path, Option(help="A new directory for the recording.")],
    config: Annotated[Path | None, Option(help="The line's file.")] = None,
    url: Annotated[
        str | None, Option(help="Record through the service that runs here, which has the camera.")
    ] = None,
    line: Annotated[
        str | None, Option(help="With --url: the line's name, instead of its file.")
    ] = None,
    seconds: Annotated[float, Option(min=0.1, max=6 * 3600)] = 10,
    fps: Annotated[float, Option(min=0.01, max=1000, help="The maximum frame rate.")] = 10,
    data: LineDataOption = None,
) -> None:
    """Record a line's raw frames, with their times, the line's file and its calibration.

    With --url, the token is PINPITCH_TOKEN, or else admin-token in the data directory.
    """
    from service.config.documents import read_text
    from service.recording.recordings import FRAMES_DIRECTORY

    if out.exists():
        raise SetupError(f"{out} exists: choose a new directory")
    if url and (name := line or (config and config.stem)):
        data_directory = data or get_default_data_directory(config or Path("line.toml"))
        token = os.environ.get("PINPITCH_TOKEN") or read_text(data_directory / "admin-token")
        line_url = f"{url.rstrip('/')}/api/v1/lines/{quote(name)}/"
        _record_via_service(line_url, token, seconds, fps, out)
    elif config:
        # On the main thread, the camera's library would intercept Ctrl-C.
        stopped = threading.Event()
        with ThreadPoolExecutor(1) as executor, ExitStack() as cleanup:
            cleanup.callback(stopped.set)
            executor.submit(_record_from_camera, config, seconds, fps, out, stopped).result()
    else:
        raise SetupError("give --config, or --url and --line")
    print(
        f"{len([*(out / FRAMES_DIRECTORY).glob('*.bmp')])} frames are in {out / FRAMES_DIRECTORY}"
    )


def _record_from_camera(
    config: Path, duration_s: float, fps: float, directory: Path, stopped: threading.Event
) -> None:
    from camera.sources.frame_table import write_frame
    from service.config.served_lines import load_served_lines
    from service.recording import recordings
    from service.runtime.worker.sources import check_source, open_source

    check_source(line := load_served_lines([config])[0])
    with closing(open_source(line)) as source:
        if (frame := source.read_frame(_FIRST_FRAME_TIMEOUT_S)) is None:
            raise SetupError("the camera sends no frames: try `pinpitch doctor`")
        recordings.require_free_space(directory, round(duration_s * fps) * frame.image.nbytes)
        recordings.create_recording(directory, line, recordings.create_metadata(line, "requested"))
        due_s = frame.arrived_s
        end_s = frame.arrived_s + duration_s
        while time.monotonic() < end_s and not stopped.is_set():
            if frame and frame.arrived_s >= due_s:
                write_frame(directory / recordings.FRAMES_DIRECTORY, frame)
                due_s = recordings.compute_next_due_s(due_s, frame.arrived_s, 1 / fps)
            frame = source.read_frame(0.1)


def _record_via_service(
    url: str, token: str, duration_s: float, fps: float, directory: Path
) -> None:
    import httpx

    def check_status(response: httpx.Response) -> None:
        if not response.is_success:
            detail = response.read().decode()
            raise ConflictError(f"the service answers {response.status_code}: {detail}")

    headers = {"Authorization": f"Bearer {token.strip()}"}
    hooks = {"response": [check_status]}
    directory.parent.mkdir(parents=True, exist_ok=True)
    try:
        with (
            httpx.Client(base_url=url, headers=headers, event_hooks=hooks, timeout=30) as client,
            tempfile.TemporaryDirectory(prefix=".", dir=directory.parent) as staging,
        ):
            request = {"seconds": duration_s, "fps": fps}
            name = client.post("recordings", json=request).json()["name"]
            time.sleep(duration_s)
            while not _has_ended(listing := client.get(f"recordings/{name}").json()):
                time.sleep(0.2)
            archive = Path(staging, "files.tar")
            with (
                client.stream("GET", f"recordings/{name}/files.tar") as response,
                archive.open("wb") as file,
            ):
                file.writelines(response.iter_bytes())
            with tarfile.open(archive) as files:
                files.extractall(staging, filter="data")
            next(filter(Path.is_dir, Path(staging).iterdir())).rename(directory)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"{url} cannot be reached: {error}") from error
    if problem := listing.get("problem"):
        raise ConflictError(f"{directory} has only {listing['frames']} frames, because {problem}")


def _has_ended(listing: dict[str, object]) -> bool:
    return bool(listing["finished"] or listing.get("problem"))


def replay(
    recording: Annotated[
        Path, Argument(help="A recording or, with --config, a directory of frames or a video.")
    ],
    config: Annotated[
        Path | None, Option(help="The line's file [default: the one in the recording].")
    ] = None,
    weights: WeightsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a recording through the line's rules, and print the alarms that rise.

    The exit status is 1 if an alarm for which it was made does not rise again.
    """
    from models.weights import compute_weights_id
    from service.runtime.replay import is_alarm_reproduced, load_replay, replay_alarms
    from service.runtime.worker.sources import load_local_detector

    line, metadata = load_replay(recording, config)
    if (
        metadata
        and (used_id := compute_weights_id(weights or line.file.model.weights)) != metadata.weights
    ):
        print_error(f"note: recorded with the weights {metadata.weights}, and these are {used_id}")
    alarms, status = replay_alarms(recording, line, metadata, load_local_detector(line, weights))
    if status.wear is None and not alarms:
        print_error(f"note: no wear was measured: {status.problem or 'too few links passed'}")
    elif status.coverage is not None and status.coverage < 1:
        print_error(f"note: {status.coverage:.0%} of the links were measured")
    for alarm in alarms:
        text = f"{alarm.kind} {alarm.severity}: {alarm.message}"
        print(alarm.model_dump_json() if as_json else text)
    if not alarms and not as_json:
        print("No alarm rises.")
    recorded = metadata.alarms if metadata else []
    missing = [alarm for alarm in recorded if not is_alarm_reproduced(alarm, alarms)]
    for alarm in missing:
        print_error(f"pinpitch: alarm {alarm.id} does not rise again: {alarm.message}")
    raise Exit(bool(missing))
