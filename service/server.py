"""The service: claims its ports and data directory, and runs the lines and protocols."""

import asyncio
import gc
import logging
import os
import signal
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from pythonjsonlogger.json import JsonFormatter

from models.runtime.backends import get_gpu_advice
from service.api.access import AccessPolicy
from service.api.app import add_register_routes, create_app
from service.api.connections import create_protocol_class, open_listener
from service.api.jobs import JobPool
from service.config.changes import flatten_settings
from service.config.line import LineConfig
from service.config.plant import MAX_UNIT, Audience, Http, Plant, format_address, is_loopback
from service.config.served_lines import require_twin
from service.errors import USER_FACING_ERRORS, SetupError
from service.outputs import connect_plant, start_notifications, translate_secret_errors
from service.parallel import get_lane_count
from service.protocols.metrics import Metrics
from service.protocols.modbus import ModbusService
from service.runtime.commands import LineInputs
from service.runtime.feed import Feed
from service.runtime.gpu.supervisor import open_gpu_endpoint
from service.runtime.line import Line
from service.runtime.reconfiguration import reload_files
from service.runtime.register.chains import Register
from service.runtime.register.survey_queue import SurveyQueue
from service.runtime.shared_worker import SharedWorker
from service.runtime.supervisor import Supervisor, list_start_delays_s, select_process_context
from service.runtime.worker.sources import check_line, get_file_fps
from service.storage.certificates import HTTP_FILES, compute_fingerprint, ensure_self_signed
from service.storage.line_registry import NamingOptions, PlcAddress, register_lines
from service.storage.plant_settings import report_plant_changes
from service.storage.station_files import ServedFiles, save_served_files
from service.storage.store import Store, get_recordings_directory, open_store
from service.storage.tokens import TokenStore, load_admin_token

_STUCK_TIMEOUT_S = 20.0  # without a snapshot, after which systemd's watchdog is no longer reset
_MAX_SINGLE_LANE_FPS = 40  # one core measures this many frames a second with time to spare
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServiceOptions:
    data_directory: Path
    port: int
    host: str = "127.0.0.1"
    plant: Plant = field(default_factory=Plant)
    json_logs: bool = False
    naming: NamingOptions = field(default_factory=NamingOptions)
    plant_path: Path | None = None  # from which `plant` was read
    is_public: bool = False  # see `AccessPolicy`


def run_service(
    configs: list[LineConfig], options: ServiceOptions, on_ready: Callable[[str], None]
) -> None:
    """Runs until SIGINT or SIGTERM. Calls `on_ready` with the service's URL once it listens."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there are lines to reload
    _check_setup(configs, options)
    _start_logging(options.json_logs)
    if advice := get_gpu_advice():
        _log.warning(advice)
    plant = options.plant
    destinations = ["mqtt"] if plant.mqtt and configs else []
    if plant.webhook and plant.webhook.send == "changes":
        destinations.append("webhook")
    with (
        open_listener(options.host, options.port) as listener,
        open_store(options.data_directory, destinations) as store,
        ExitStack() as cleanup,
    ):
        host, port = listener.getsockname()[:2]
        units = plant.modbus.units if plant.modbus else None
        addresses = register_lines(store, configs, options.naming, units)
        line_paths = [config.path.absolute() for config in configs if config.path]
        plant_path = options.plant_path and options.plant_path.absolute()
        save_served_files(options.data_directory, ServedFiles(lines=line_paths, plant=plant_path))
        tokens = TokenStore(
            store.database, options.data_directory, load_admin_token(options.data_directory)
        )
        report_plant_changes(
            options.data_directory, flatten_settings(plant), tokens.record_setting_change
        )
        access = AccessPolicy(tokens, options.is_public, plant)
        ssl_context = _create_ssl_context(plant.http, host, options.data_directory)
        lines = _create_lines(configs, store, cleanup.enter_context(open_gpu_endpoint()))
        jobs = cleanup.enter_context(closing(JobPool()))
        metrics = Metrics([line.feed for line in lines], store)
        app = create_app(
            lines, access, jobs, store.receipts, metrics.render_text, lambda: server.should_exit
        )
        server: uvicorn.Server = _create_http_server(app, plant, ssl_context)
        cleanup.enter_context(_exit_if_a_thread_dies(server))
        connect_plant(lines, addresses, plant, options.host, store, tokens, cleanup)
        for line in lines:
            line.start_thread()
            cleanup.callback(line.stop_thread)
        _start_register(app, lines, store, cleanup)
        signal.signal(
            signal.SIGHUP,
            lambda *_: threading.Thread(target=_reload_lines, args=[lines], daemon=True).start(),
        )
        scheme = "https" if ssl_context else "http"
        url = f"{scheme}://{format_address(host, port)}"
        public_url = url if is_loopback(host) else f"{scheme}://{socket.gethostname()}:{port}"
        start_notifications(lines, plant, store, plant.http.url or public_url, cleanup)
        gc.freeze()  # a collection that scans the libraries' objects delays a PLC's poll by 0.1 s
        asyncio.run(
            _serve_protocols(server, listener, lines, addresses, options, lambda: on_ready(url))
        )


def _start_register(app: FastAPI, lines: list[Line], store: Store, cleanup: ExitStack) -> None:
    register = Register(store.database, lines)
    survey_queue = SurveyQueue(register, store.directory / "uploads")
    add_register_routes(app, register, survey_queue)
    register.start_warm_up()
    survey_queue.start_thread()
    cleanup.callback(survey_queue.close)


def _create_lines(
    configs: list[LineConfig], store: Store, gpu_endpoint: socket.socket | None
) -> list[Line]:
    def get_directory(config: LineConfig) -> Path:
        return get_recordings_directory(store.directory, config.store_key)

    cameras = [config for config in configs if not config.host]
    context = select_process_context(len(cameras))
    supervisors = {
        config.id: Supervisor(
            config,
            _get_lane_count(config, len(cameras)),
            get_directory(config),
            gpu_endpoint,
            context,
            start_delay_s,
        )
        for config, start_delay_s in zip(cameras, list_start_delays_s(len(cameras)), strict=True)
    }
    feeds = dict[str, Feed]()
    lines = []
    for config in configs:
        owner = supervisors[(config.host or config).id]
        worker = SharedWorker(owner, config, get_directory(config)) if config.host else owner
        lines.append(Line(config, store, worker, feeds))
    return lines


def _get_lane_count(config: LineConfig, camera_count: int) -> int:
    """Returns the number of frames that the worker of `config` measures concurrently."""
    lane_count = max(get_lane_count() // camera_count, 1)
    if config.simulated:  # its results depend on the count, and must be the same on a pool
        return 1 if get_file_fps(config) <= _MAX_SINGLE_LANE_FPS else lane_count
    if config.file.model.pool:  # its client mostly waits
        return max(lane_count, 2)
    fps = config.file.camera and config.file.camera.fps
    return 1 if fps and fps <= _MAX_SINGLE_LANE_FPS else lane_count


def _check_setup(configs: list[LineConfig], options: ServiceOptions) -> None:
    if len(configs) > MAX_UNIT:
        raise SetupError(f"one service takes up to {MAX_UNIT} lines")
    for config in configs:
        check_line(config)
        require_twin(config, [other.id for other in configs])
    plant = options.plant
    audiences: list[Audience] = [*plant.notify.values(), plant.webhook or Audience()]
    referenced = {
        *plant.ethernet_ip,
        *(line for audience in audiences for line in audience.lines or ()),
    }
    if unknown := referenced - {config.id for config in configs}:
        raise SetupError(f"{min(unknown)!r} in the plant file is none of the served lines")
    with ExitStack() as probes:  # the protocols' libraries do not report why a bind fails
        for protocol in options, options.plant.modbus, options.plant.opcua:
            if protocol:
                probes.enter_context(open_listener(options.host, protocol.port))


def _reload_lines(lines: list[Line]) -> None:
    for line in lines:
        with suppress(*USER_FACING_ERRORS):  # it is in the log and the audit trail
            reload_files(line, "SIGHUP")
    _log.info("the lines' files have been read again; the plant file is read only at a start")


def _create_ssl_context(settings: Http, host: str, data_directory: Path) -> ssl.SSLContext | None:
    """Returns None on loopback, unless `settings` name a certificate."""
    certificate_path, key_path = settings.certificate, settings.key
    if certificate_path is None and is_loopback(host):
        return None
    with translate_secret_errors("http"):
        if certificate_path is None:
            certificate_path, key_path = ensure_self_signed(
                HTTP_FILES, data_directory, host, settings.names
            )
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate_path, key_path)
        fingerprint = compute_fingerprint(certificate_path)
    _log.info("http: %s has the SHA-256 fingerprint %s", certificate_path, fingerprint)
    return context


def _create_http_server(
    app: FastAPI, plant: Plant, ssl_context: ssl.SSLContext | None
) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=create_protocol_class(plant.plc.addresses, ssl_context),
        ws="none",
        backlog=128,  # this many are accepted at once, before any connection is evicted
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
        timeout_keep_alive=75,
    )
    server = uvicorn.Server(config)
    # Uvicorn raises the signal again when it is done, which must not cut the clean-up short.
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
    return server


@contextmanager
def _exit_if_a_thread_dies(server: uvicorn.Server) -> Iterator[None]:
    """Stops the service: a protocol without its thread would serve stale values indefinitely."""
    dead_threads: list[str] = []

    def on_thread_error(crash: threading.ExceptHookArgs) -> None:
        dead_threads.append(name := crash.thread.name if crash.thread else "")
        _log.critical("the thread %s died", name, exc_info=crash.exc_value)
        server.should_exit = True

    threading.excepthook = on_thread_error
    yield
    if dead_threads:
        raise SetupError(f"stopped, because the thread {dead_threads[0]} died: see the log")


async def _serve_protocols(
    server: uvicorn.Server,
    listener: socket.socket,
    lines: list[Line],
    addresses: dict[str, PlcAddress],
    options: ServiceOptions,
    on_ready: Callable[[], None],
) -> None:
    async with AsyncExitStack() as cleanup:
        if settings := options.plant.modbus:
            units = [(line.feed, LineInputs(line), addresses[line.config.id]) for line in lines]
            modbus = ModbusService(units, options.host, settings, options.plant.plc.addresses)
            await modbus.serve_forever(background=True)
            cleanup.push_async_callback(modbus.shutdown)
        cleanup.callback(asyncio.create_task(_notify_systemd(lines)).cancel)
        on_ready()
        await server.serve([listener])
    # A request that waits for a hung database would block the exit indefinitely.
    forced_exit = threading.Timer(_STUCK_TIMEOUT_S + 2 * len(lines), os._exit, [1])
    forced_exit.daemon = True
    forced_exit.start()


async def _notify_systemd(lines: list[Line]) -> None:
    """Resets systemd's watchdog only while the event loop and every line's thread are running."""
    if not (address := os.environ.get("NOTIFY_SOCKET")):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as systemd:
        systemd.connect("\0" + address[1:] if address[0] == "@" else address)
        systemd.send(b"READY=1")
        while True:
            if all(time.monotonic() - line.snapshot.created_s < _STUCK_TIMEOUT_S for line in lines):
                await asyncio.get_running_loop().sock_sendall(systemd, b"WATCHDOG=1")
            await asyncio.sleep(2)


def _start_logging(as_json: bool) -> None:
    logging.Formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    fields = ("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    names = {"asctime": "time", "levelname": "level"}
    handler.setFormatter(
        JsonFormatter(*fields, rename_fields=names) if as_json else logging.Formatter(*fields)
    )
    logging.basicConfig(handlers=[handler])
    logging.getLogger("service").setLevel(logging.INFO)
    for library in "asyncua", "pymodbus":  # they log every client error
        logging.getLogger(library).setLevel(logging.CRITICAL)
