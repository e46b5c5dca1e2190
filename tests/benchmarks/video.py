"""Time and peak memory of `survey` on a hand-held 1080p video.

The arguments are video durations in minutes (default: 1). Each video is surveyed twice: as usual,
which stops after a few laps, and to its end, as a chain that passes only once or twice would be.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import av

from camera.simulation.raster.scene import create_virtual_camera
from camera.simulation.source import LoopConfig, RunningChain
from tests.support.clients import list_process_tree, read_resident_mb
from tests.support.images import PINPITCH
from tests.support.videos import simulate_camera_shake, write_video

LAP_FRAMES = 60
FPS = 30
UNLIMITED_SURVEY = """
import os
os.environ["OPENBLAS_NUM_THREADS"] = "1"
from service.cli.main import run
from service.measurement import recording
recording._ENOUGH_PASSES = 10**6
run()
"""


def repeat_video(file, output_file, repeat_count):
    """Writes `repeat_count` copies of a one-lap video to `output_file`, without re-encoding."""
    with av.open(str(output_file), "w") as target:
        for lap_index in range(repeat_count):
            with av.open(str(file)) as source:
                video = source.streams.video[0]
                stream = target.streams[0] if lap_index else target.add_stream_from_template(video)
                timestamp_offset = int(lap_index * LAP_FRAMES / FPS / video.time_base)
                for packet in source.demux(video):
                    if packet.dts is not None:
                        packet.pts += timestamp_offset
                        packet.dts += timestamp_offset
                        packet.stream = stream
                        target.mux(packet)
    return output_file


def time_survey(command, file):
    options = "--chain", "ANSI 80", "--report", file.with_suffix(".html")
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*command, "survey", file, *options], stdout=subprocess.PIPE, text=True
    ) as survey:
        # The child's ru_maxrss starts at this process's size, so its memory is polled.
        peak_mb = 0
        while not (wait_result := os.wait4(survey.pid, os.WNOHANG))[0]:
            with suppress(OSError):  # a lane has ended
                peak_mb = max(peak_mb, read_resident_mb(*list_process_tree(survey.pid)))
            time.sleep(0.1)
        lines = survey.stdout.read().splitlines()
    usage = wait_result[2]
    return (
        f"{time.perf_counter() - start_time:.1f} s, "
        f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {peak_mb} MB; {lines[0]}"
    )


def main():
    camera = create_virtual_camera((1920, 1080), 1500, 8.4, 0.03, 0.1 + 0.15j, barrel=0.03)
    chain = RunningChain(LoopConfig("roller", 25.4, 7.9, 40, 1), camera)
    images = [chain.render_at_travel(40 * frame / LAP_FRAMES).image for frame in range(LAP_FRAMES)]
    with tempfile.TemporaryDirectory() as directory:
        lap_file = write_video(Path(directory, "lap.mp4"), simulate_camera_shake(images))
        for minutes in map(int, sys.argv[1:] or (1,)):
            file = repeat_video(
                lap_file, Path(directory, "video.mp4"), minutes * 60 * FPS // LAP_FRAMES
            )
            print(f"{minutes} min, {file.stat().st_size / 1e6:.0f} MB")
            print("as usual:", time_survey([PINPITCH], file))
            print("to its end:", time_survey([sys.executable, "-c", UNLIMITED_SURVEY], file))


if __name__ == "__main__":
    main()
