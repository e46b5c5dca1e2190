"""`pinpitch serve`, `demo`, `pool` and `alive`."""

import os
import sys
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from service.cli.options import (
    ChainOption,
    DeviceOption,
    LineDataOption,
    PitchOption,
    WeightsOption,
    get_default_data_directory,
    print_error,
)
from service.cli.simulate import KindOption, SpeedOption, ViewOption
from service.errors import SetupError

Port = Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")]


def serve_lines(
    config: Annotated[
        list[Path] | None, Option(help="A line's file. Repeat it for more lines.")
    ] = None,
    data: LineDataOption = None,
    port: Port = 8000,
    host: Annotated[
        str, Option(help="For every protocol. Beyond loopback, HTTP uses TLS.")
    ] = "127.0.0.1",
    plant: Annotated[
        Path | None, Option(help="The plant file: TLS, Modbus, OPC UA, MQTT, webhook.")
    ] = None,
    modbus_port: Annotated[
        int | None, Option(min=1, max=65535, help="Serve Modbus TCP here.")
    ] = None,
    plc_address: Annotated[
        list[str] | None,
        Option(metavar="ADDRESS", help="This client may read the PLC signals without a token."),
    ] = None,
    renamed: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="A line's file has a new name: move its data and unit."),
    ] = None,
    new_line: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="This line is a new conveyor, and no former line renamed."),
    ] = None,
    device: DeviceOption = None,
    json_logs: Annotated[bool, Option("--json-logs", help="Log one JSON object a line.")] = False,
) -> None:
    """Watch lines, and serve their results and alarms, and the register of all chains."""
    from service import server
    from service.config.plant import load_plant
    from service.config.served_lines import load_served_lines
    from service.storage.line_registry import NamingOptions

    settings = load_plant(plant, modbus_port, plc_address or [])
    lines = [line.with_device(device) for line in load_served_lines(config or [])]
    if not (files := config or ([plant] if plant else [])) and data is None:
        raise SetupError("give --config for a line, or with no line --data for the register")
    file_stems = {other.stem for file in files for other in file.parent.glob(f"*{file.suffix}")}
    naming = NamingOptions(dict(map(_parse_rename, renamed or [])), new_line or [], file_stems)
    directory = (data or _find_data_directory(files)).absolute()
    message = f"The data directory is {'' if directory.exists() else 'new: '}{directory}"

    def on_ready(url: str) -> None:
        if data is None:
            _link_data_directory(files, directory)
        print(
            f"Serving {url}/\n{message}\nThe token is {_describe_token_location(directory)}",
            flush=True,
        )

    options = server.ServiceOptions(directory, port, host, settings, json_logs, naming, plant)
    server.run_service(lines, options, on_ready)


def _parse_rename(text: str) -> tuple[str, str]:
    old, _, new = text.partition("=")
    if not (old and new):
        raise SetupError(f"--renamed {text}: give both names without .toml, as in belt-1=oven")
    return old, new


def _find_data_directory(files: list[Path]) -> Path:
    """Returns the data directory beside any of `files`, so that their order does not matter."""
    paths = [get_default_data_directory(file) for file in files]
    for path in paths:
        if path.is_symlink() and not path.exists():
            raise SetupError(
                f"{path} leads to {path.readlink()}, which is gone: "
                "give the data directory with --data, or delete that link to start afresh"
            )
    in_use = {path.resolve(): path for path in paths if any(path.glob("*"))}
    if len(in_use) > 1:
        raise SetupError(
            f"there is data in {' and in '.join(map(str, in_use))}: "
            "choose one with --data, or serve each line from its own"
        )
    return next(iter(in_use.values()), paths[0])


def _link_data_directory(files: list[Path], directory: Path) -> None:
    """Creates a symlink beside each file, so that a line served alone still finds its data."""
    for path in map(get_default_data_directory, files):
        try:
            if not path.exists():
                path.symlink_to(os.path.relpath(directory.resolve(), path.parent.resolve()))
        except OSError as error:
            print_error(f"{path} cannot be made ({error.strerror}): always give --data {directory}")


def run_demo(
    port: Port = 8000,
    browser: Annotated[bool, Option(help="Open the dashboard.")] = True,
    chain_name: ChainOption = None,
    pitch_mm: PitchOption = None,
    kind: KindOption = None,
    speed_mm_s: SpeedOption = None,
    pitches_in_view: ViewOption = None,
) -> None:
    """Serve a simulated, wearing chain through the real detector. Nothing is kept."""
    from service import server
    from service.cli.demo_line import write_demo_history, write_demo_line
    from service.cli.scenario import Scenario
    from service.config.served_lines import load_served_lines

    scenario = Scenario.from_options(chain_name, pitch_mm, kind, speed_mm_s, pitches_in_view)
    os.environ.pop("PINPITCH_DATABASE", None)  # the demo must not write to a station's database
    with tempfile.TemporaryDirectory(prefix="pinpitch-demo-") as name:
        data = Path(name)
        lines = load_served_lines([write_demo_line(data, scenario)])
        write_demo_history(lines[0], data)
        token = _create_demo_token(data)

        def on_ready(url: str) -> None:
            sign_in_url = f"{url}/#token={token}"
            print(
                "A simulated chain is running. After half a minute one of its joints opens.\n"
                f"  dashboard  {url}/\n  signed in  {sign_in_url}\n"
                f"  API        {url}/api/v1/lines\n  PLC        {url}/api/v1/lines/demo/plc\n"
                "Ctrl-C ends the demo.",
                flush=True,
            )
            has_display = sys.platform != "linux" or "DISPLAY" in os.environ
            if browser and has_display and sys.stdout.isatty():
                threading.Thread(target=webbrowser.open, args=(sign_in_url,), daemon=True).start()

        server.run_service(lines, server.ServiceOptions(data, port, is_public=True), on_ready)


def _create_demo_token(data_directory: Path) -> str:
    """Returns a new admin token, which unlike PINPITCH_TOKEN is safe to print."""
    from service.storage.store import open_store
    from service.storage.tokens import TokenStore, load_admin_token

    with open_store(data_directory) as store:
        tokens = TokenStore(store.database, data_directory, load_admin_token(data_directory))
        return tokens.create_token("demo", "admin", "pinpitch")


def start_pool(
    address: Annotated[str, Option(help="The Ray cluster's head, as HOST:PORT.")] = "auto",
    replicas: Annotated[int, Option(min=1, help="Detectors to run, one core each.")] = 1,
    gpus: Annotated[
        float, Option(min=0, max=1, help="The share of a GPU for each; 0 uses the CPU.")
    ] = 0,
    host: Annotated[str, Option(help="Where each node listens.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8100,
    weights: WeightsOption = None,
) -> None:
    """Deploy the detector on a Ray cluster, for lines whose file names it as their pool."""
    from service.runtime.worker.pool import deploy_pool

    deploy_pool(address, host, port, replicas, gpus, weights)
    print(f"The pool serves on port {port} of each node.")


def check_health(port: Port = 8000) -> None:
    """Exit with 0 if a service on this machine answers. For health checks."""
    import httpx

    with suppress(httpx.HTTPError):  # this route takes plain HTTP even if the service has TLS
        httpx.get(f"http://127.0.0.1:{port}/api/v1/health", trust_env=False).raise_for_status()
        return
    raise SetupError(f"no service answers on port {port}")


def _describe_token_location(data: Path) -> str:
    return (
        "in PINPITCH_TOKEN"
        if os.environ.get("PINPITCH_TOKEN", "").strip()
        else f"in {data / 'admin-token'}"
    )
