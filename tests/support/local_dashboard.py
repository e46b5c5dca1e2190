"""Serves a `LocalStation` over HTTP and Modbus TCP. Its line changes only when a test runs it."""

import asyncio
import socket
import struct
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import uvicorn

from service.api.app import add_register_routes
from service.config.plant import Modbus
from service.protocols.modbus import ModbusService
from service.runtime.commands import LineInputs
from service.runtime.register.chains import Register
from service.runtime.register.survey_queue import SurveyQueue
from service.runtime.signals import SIGNALS
from service.storage.line_registry import PlcAddress
from tests.support.browser import open_dashboard
from tests.support.local_station import LocalStation
from tests.support.serving import TIMEOUT_S, Service, find_free_port, wait_until

_PLANNER_THREADS = "forecast", "prognosis", "repair plan"
_FIRST_SIGNAL_REGISTER = 2


class ServedStation(LocalStation):
    """Use `service` for requests: `send_request` cannot run beside Playwright's event loop."""

    cache_time_s = 0.0

    def settle_plans(self):
        """Expires the line's background computations, and waits until their results are published."""
        for _ in range(2):  # the prognosis waits for the forecast
            self._join_planner()
            self.cache_time_s += 3600
            self.line.run_step()
        self._join_planner()
        self.line.run_step()
        self.wait_for_writes()

    def change_table(self, name, **values):
        """Changes settings of the table `name` of the line's file."""
        config = self.line.config
        table = getattr(config.file, name).model_copy(update=values)
        file = config.file.model_copy(update={name: table})
        self.line.apply_config(replace(config, file=file), "admin")

    def get_link_number(self, true_link):
        self.rig.pipeline = self.line.execute_command(lambda runner: runner.pipeline)
        self.rig.state = self.line.execute_command(lambda runner: runner.history.checkpoint)
        return self.rig.get_link_number(true_link)

    def acknowledge_alarms(self):
        for alarm in self.service.get("alarms", standing=True)["items"]:
            self.service.post(f"alarms/{alarm['id']}/ack").raise_for_status()

    def read_modbus_signals(self):
        layout = ">" + "".join("i" if signal.wide else "h" for signal in SIGNALS.values())
        size = struct.calcsize(layout)
        request = struct.pack(">HHHBBHH", 1, 0, 6, 1, 3, _FIRST_SIGNAL_REGISTER, size // 2)
        with socket.create_connection(("127.0.0.1", self.modbus_port), TIMEOUT_S) as connection:
            connection.sendall(request)
            response = connection.recv(9 + size, socket.MSG_WAITALL)
        return dict(zip(SIGNALS, struct.unpack(layout, response[9:]), strict=True))

    @contextmanager
    def open_page(self, browser, viewport, allowed_errors="none"):
        """Like `open_dashboard`. The rig has no images."""
        with open_dashboard(browser, self.service, viewport, allowed_errors) as page:
            page.context.route("**/*.jpg*", lambda route: route.fulfill(status=204))
            yield page

    def _join_planner(self):
        for thread in threading.enumerate():
            if thread.name in _PLANNER_THREADS:
                thread.join()


@contextmanager
def serve_rig(rig, directory):
    """Yields a `ServedStation`, whose `service` is a REST client."""
    with (
        closing(ServedStation(rig, directory)) as station,
        pytest.MonkeyPatch.context() as patch,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        rig_clock = SimpleNamespace(monotonic=lambda: rig.now_s, time=time.time)
        patch.setattr("service.runtime.snapshot.time", rig_clock)
        cache_clock = SimpleNamespace(monotonic=lambda: station.cache_time_s)
        patch.setattr("service.runtime.background_cache.time", cache_clock)
        line = station.line
        register = Register(station.store.database, [line])
        add_register_routes(station._app, register, SurveyQueue(register, directory / "uploads"))
        server = uvicorn.Server(uvicorn.Config(station._app, log_config=None, access_log=False))
        station.modbus_port = find_free_port()

        async def run_servers():
            unit = line.feed, LineInputs(line), PlcAddress(unit=1, code=1)
            modbus = ModbusService([unit], "127.0.0.1", Modbus(port=station.modbus_port), [])
            await modbus.serve_forever(background=True)
            await server.serve([listener])
            await modbus.shutdown()

        thread = threading.Thread(target=asyncio.run, args=[run_servers()])
        thread.start()
        try:
            wait_until(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            station.service = Service(None, url, line.config.id)
            with station.service.http:
                yield station
        finally:
            server.should_exit = True
            thread.join()
