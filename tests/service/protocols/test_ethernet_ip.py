"""EtherNet/IP, against cpppo's simulation of a Logix controller on loopback."""

import socket
import struct
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import count

import pytest
from pylogix import PLC

from service.config.plant import Controller
from service.protocols.ethernet_ip import EtherNetIpClient
from service.runtime.signals import SIGNALS
from tests.service.protocols.line_files import copy_line_file, create_feed
from tests.support.images import expect_cli_error
from tests.support.serving import TIMEOUT_S, find_free_port, serve_line, wait_until

pytestmark = pytest.mark.live


@contextmanager
def run_controller(port):
    """Yields a pylogix client of a simulated controller with the tags Signals and Inputs."""
    command = [sys.executable, "-m", "cpppo.server.enip", "--no-udp", "-a", f"127.0.0.1:{port}"]
    with subprocess.Popen([*command, "Signals=DINT[32]", "Inputs=DINT[4]"]) as process:
        try:
            with PLC("127.0.0.1", timeout=60, port=port) as plc:
                wait_until(lambda: plc.Read("Inputs", 4).Status == "Success")
                yield plc
        finally:
            process.kill()


def read_signals(plc):
    return dict(zip(["code", *SIGNALS], plc.Read("Signals", 1 + len(SIGNALS)).Value, strict=True))


def test_controller_receives_signals_and_sends_inputs(worn_line, tmp_path):
    line_path = copy_line_file(worn_line, tmp_path, fps=10)
    port = find_free_port()
    plant_path = tmp_path / "plant.toml"
    scan_numbers = count(1)
    table = f'host = "127.0.0.1"\nport = {port}\nsignals_tag = "Signals"\ninputs_tag = "Inputs"\n'
    plant_path.write_text(f"[ethernet_ip.lime]\n{table}")
    assert "none of the served" in expect_cli_error(
        "serve", "--config", line_path, "--plant", plant_path
    )
    plant_path.write_text(f"[ethernet_ip.line]\n{table}")
    with serve_line(line_path, tmp_path / "data", "--plant", plant_path) as service:
        service.wait_for_signals(ok=1, warning=1)  # before the controller is started
        with run_controller(port) as plc:

            def write_inputs(running, acknowledge):
                return plc.Write("Inputs", [next(scan_numbers), running, acknowledge, 0])

            first = wait_until(lambda: (signals := read_signals(plc))["permit"] and signals)
            wait_until(
                lambda: (
                    read_signals(plc)["elongation_bp"] == service.get("plc")["elongation_bp"] > 140
                )
            )
            assert first["code"] > 0
            assert first["days_left"] == -1
            wait_until(lambda: read_signals(plc)["heartbeat"] > first["heartbeat"] + 5)
            assert read_signals(plc)["idle"] == 0  # `running` is 0, but `counter` has not advanced
            wait_until(lambda: write_inputs(running=0, acknowledge=0) and read_signals(plc)["idle"])
            write_inputs(running=1, acknowledge=1)
            entry, *_ = wait_until(lambda: service.list_audit_entries("acknowledged"))
            assert entry["actor"] == "ethernet_ip 127.0.0.1"
            service.wait_for_signals(3, idle=0)  # before the 0 would have expired
            service.process.terminate()
            wait_until(lambda: {"permit": 0, "fault": 1}.items() <= read_signals(plc).items())


@pytest.mark.parametrize("byte_count", [10, 26], ids=["header", "payload"])
def test_client_reconnects_if_the_controller_closes_in_mid_reply(byte_count):
    register_session_reply = struct.pack("<HH20xI", 0x65, 4, 1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(TIMEOUT_S)
        port = listener.getsockname()[1]
        settings = Controller(host="127.0.0.1", port=port, signals_tag="Signals")
        with closing(EtherNetIpClient(create_feed(), None, 1, settings)):
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(register_session_reply[:byte_count])
            with listener.accept()[0] as connection:
                assert connection.recv(4096)[:2] == register_session_reply[:2]
