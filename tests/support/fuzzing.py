"""Schemathesis against the running service."""

import subprocess

from tests.support.images import PINPITCH, write_line_variant
from tests.support.serving import TIMEOUT_S, TOKEN, serve_line, wait_until


def fuzz_api(file, directory, example_count):
    """Returns Schemathesis's report, after asserting no failures and that the line still measures."""
    file = write_line_variant(file, "fuzzed", new="[recorder]\ndisk_mb = 50\n")
    settings = file.read_text()
    (directory / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{file.stem}"\n')
    # `events` and `calibration/chain` are long-running, and a fuzzed setting can make `ready` 503.
    options = [
        f"--header=Authorization: Bearer {TOKEN}",
        "--checks=not_a_server_error,response_schema_conformance",
        f"--max-examples={example_count}",
        f"--request-timeout={TIMEOUT_S}",
        "--seed=1",
        "--exclude-path-regex=(events|calibration/chain|ready)$",
        "--phases=coverage,fuzzing",
    ]
    with serve_line(file, directory / "data") as service:
        service.wait_for_signals(warning=1)
        command = [PINPITCH.with_name("schemathesis"), "run", f"{service.url}/openapi.json"]
        process = subprocess.run(
            [*command, *options], cwd=directory, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stdout[-6000:]
        file.write_text(settings)
        service.post("settings/reload").raise_for_status()
        wait_until(service.is_ready)
        assert service.get_state()["worker"]["restarts"] == 0
    return process.stdout
