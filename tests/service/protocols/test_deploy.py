"""The files in `deploy/`, as far as they can be tested without a PLC or Docker."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from service.protocols.modbus import RUNNING_REGISTER, encode_registers
from service.runtime.signals import SIGNALS, UNKNOWN, Signals
from tests.support.serving import find_tool

ROOT = Path(__file__).parents[3]
LINE_CODE = 123_456_789  # its low word is negative as an INT
SCAN_MS = 7


def compile_structured_text(text):
    """Translates the subset of Structured Text that the example programs use to Python code."""
    text = re.sub(r"//.*|(?s:\(\*.*?\*\))", "", text)
    text = re.split(r"\bBEGIN\b|END_FUNCTION_BLOCK", text)[-2:][0]
    for pattern, replacement in {
        r"T#(\d+)ms": r"\1",
        r"T#(\d+)s": r"\g<1>000",
        r"16#": "0x",
        r"#": "",
        r"S:FS": "first_scan",
        r"(?<!:)=": "==",
        r":=": "=",
        r"<>": "!=",
        r"\b(AND|OR|NOT)\b": lambda match: match[0].lower(),
        r"\b(TRUE|FALSE)\b": lambda match: match[0].title(),
        r"\s+": " ",
        r"IF (.*?) THEN (.*?)END_IF": lambda match: f"if {match[1]}: {match[2].replace(';', '@')}",
        r"; *": "\n",
        r"@": ";",
    }.items():
        text = re.sub(pattern, replacement, text)
    return compile(text.strip(), "program", "exec")


class S7Timer:
    """An on-delay timer (TON). As on an S7, it is evaluated whenever Q is read."""

    def __init__(self, plc):
        self._plc = plc
        self._deadline_ms = None

    def __call__(self, IN, PT):
        self._deadline_ms = (self._deadline_ms or self._plc.now_ms + PT) if IN else None

    @property
    def Q(self):
        return self._deadline_ms is not None and self._plc.now_ms >= self._deadline_ms


class MbClient:
    """Starts a job on a rising edge of REQ, and ends it three scans later."""

    def __init__(self, plc):
        self._plc = plc
        self._scans_left = 0
        self._request = False
        self.BUSY = self.DONE = self.ERROR = False

    def __call__(self, REQ, MB_MODE, MB_DATA_ADDR, MB_DATA_LEN, MB_DATA_PTR, **_):
        is_finished = self._scans_left == 1
        self._scans_left = max(self._scans_left - 1, 0)
        self.DONE = is_finished and self._plc.online
        self.ERROR = is_finished and not self._plc.online
        if self.DONE and MB_MODE:
            self._plc.written.append((MB_DATA_ADDR - 40001, MB_DATA_PTR))
        elif self.DONE:
            MB_DATA_PTR[:] = self._plc.read_registers(MB_DATA_LEN)
        if REQ and not self._request and not self._scans_left:
            self._scans_left = 3
        self.BUSY = self._scans_left > 0
        self._request = REQ


class PlcSimulator:
    def __init__(self, program):
        self.now_ms = 0
        self.online = True
        self.frozen = False  # stops the heartbeat
        self.code = LINE_CODE
        self.signals = {}  # overrides of the healthy signals
        self._text = (ROOT / "deploy" / program).read_text()
        self._program = compile_structured_text(self._text)
        self._heartbeat = 0
        self.running = True
        self.written = []  # (register, value)
        self._register_count = int(
            re.search(
                r"LEN := (\d+), MB_DATA_PTR := #Registers|read (\d+) holding", self._text
            ).expand(r"\1\2")
        )
        logix_timer = S7Timer(self)

        def update_timer(timer):
            logix_timer(timer.TimerEnable, timer.PRE)
            timer.DN = logix_timer.Q

        static_tags = "Heard", "Alive", "Request", "Writing", "LastHeartbeat", "Unit"
        self._tags = dict.fromkeys(static_tags, 0) | {
            "LineCode": LINE_CODE,
            "Registers": [0] * self._register_count,
            "Regs": [0] * self._register_count,
            "Connect": SimpleNamespace(),
            "Client": MbClient(self),
            "Pause": S7Timer(self),
            "Second": S7Timer(self),
            "BOOL_TO_INT": int,
            "Silence": S7Timer(self),
            "TONR": update_timer,
            "INT_TO_UINT": lambda value: value % 2**16,
            **dict.fromkeys(["INT_TO_DINT", "UINT_TO_DINT", "INT_TO_REAL"], lambda value: value),
        }

    def read_registers(self, count):
        self._heartbeat += not self.frozen
        healthy = dict.fromkeys(SIGNALS, 0) | {"valid": 1, "ok": 1, "permit": 1}
        signals = Signals(**healthy | self.signals | {"heartbeat": self._heartbeat})
        return np.array(encode_registers(signals, self.code)[:count]).astype(np.int16).tolist()

    def get_tags(self, *names):
        return [self._tags[name] for name in names]

    def run_scans(self, seconds):
        """Runs the program for `seconds`, and returns the set of values that ChainOk had."""
        chain_ok_values = set()
        for scan in range(seconds * 1000 // SCAN_MS):
            if self.online and not scan % 14:  # Rockwell's add-on instruction polls by itself
                self._tags["Regs"] = self.read_registers(self._register_count)
            self._tags |= {"Running": self.running, "Stopped": not self.running}
            self._tags["first_scan"] = not self.now_ms
            self.now_ms += SCAN_MS
            exec(self._program, self._tags)
            if "RunningReg" in self._tags and self._tags["Alive"] and scan % 143 == 0:
                address = int(re.search(r"holding register (\d+)", self._text)[1])
                self.written.append((address, self._tags["RunningReg"]))
            chain_ok_values.add(bool(self._tags["ChainOk"]))
        return chain_ok_values


@pytest.mark.parametrize("program", ["siemens.scl", "rockwell.st"])
def test_example_program_requires_its_line_code_a_heartbeat_and_permit(program):
    plc = PlcSimulator(program)
    for name, faulty_value in (
        ("online", False),
        ("frozen", True),
        ("code", LINE_CODE + 2**16),
        ("signals", {"permit": 0}),
        ("signals", {"simulated": 1}),
    ):
        plc.run_scans(1)
        assert plc.run_scans(10) == {True}
        healthy_value = getattr(plc, name)
        setattr(plc, name, faulty_value)
        plc.run_scans(4)
        assert plc.run_scans(5) == {False}, name
        setattr(plc, name, healthy_value)


@pytest.mark.parametrize("program", ["siemens.scl", "rockwell.st"])
def test_example_program_tolerates_occlusion_and_writes_running_only_to_its_line(program):
    plc = PlcSimulator(program)
    plc.signals = {"valid": 0, "ok": 0}
    for plc.running in True, False:
        plc.run_scans(1)
        plc.written.clear()
        assert plc.run_scans(10) == {True}
        assert set(plc.written) == {(RUNNING_REGISTER, plc.running)} and 9 <= len(plc.written) <= 11
    plc.code += 1
    plc.run_scans(1)
    plc.written.clear()
    plc.run_scans(5)
    assert not plc.written


@pytest.mark.parametrize("program", ["siemens.scl", "rockwell.st"])
def test_example_program_reads_the_coverage_and_the_worst_section(program):
    plc = PlcSimulator(program)
    plc.signals = {"coverage_bp": 2500, "section_bp": 187}
    plc.run_scans(1)
    assert plc.get_tags("CoveragePercent", "SectionPercent", "SectionKnown") == [25, 1.87, True]
    plc.signals = {"coverage_bp": -1, "section_bp": UNKNOWN}
    plc.run_scans(1)
    assert plc.get_tags("CoveragePercent", "SectionKnown") == [0, False]


def test_siemens_header_names_each_connection_field():
    header = (ROOT / "deploy/siemens.scl").read_text().partition("FUNCTION_BLOCK")[0]
    fields = "InterfaceId ID ConnectionType ActiveEstablished RemoteAddress RemotePort LocalPort"
    assert set(fields.split()) <= set(re.findall(r"\w+", header))


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("systemd-tmpfiles"), reason="needs root")
def test_service_groups_exist_and_service_user_can_replace_a_root_owned_calibration():
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name)).chmod(0o755)
        (path := root / "etc/pinpitch/line.calibration.json").parent.mkdir(parents=True)
        path.write_text("{}")
        path.chmod(0o600)
        users = "/usr/lib/sysusers.d/basic.conf", ROOT / "deploy/pinpitch.sysusers"
        subprocess.run([find_tool("systemd-sysusers"), "--root", root, *users], check=True)
        tmpfiles_options = "--create", ROOT / "deploy/pinpitch.tmpfiles"
        subprocess.run(
            [find_tool("systemd-tmpfiles"), "--root", root, *tmpfiles_options], check=True
        )
        (user,) = re.findall(r"^pinpitch:x:(\d+):(\d+)", (root / "etc/passwd").read_text(), re.M)
        script = (
            "import os, pathlib; from service.config import calibration as c; "
            f"new = c.load_calibration(pathlib.Path('{ROOT}/tests/support/stored/{path.name}')); "
            f"os.setgroups([]); os.setgid({user[1]}); os.setuid({user[0]}); "
            f"c.save_calibration(pathlib.Path('{path}'), new)"
        )
        subprocess.run([sys.executable, "-c", script], check=True)
        assert "camera_matrix" in path.read_text()


def test_service_and_container_are_in_the_usb_camera_group():
    unit, rules, compose = (
        (ROOT / "deploy" / name).read_text()
        for name in ("pinpitch.service", "70-pinpitch.rules", "compose.yaml")
    )
    groups = re.search(r"^SupplementaryGroups=(.*)", unit, re.M)[1].split()
    assert groups == re.findall(r'GROUP="(\w+)"', rules) == ["video"]  # Debian alone has plugdev
    services = yaml.safe_load(compose)["services"]
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert "VIDEO_GID" in services["pinpitch"]["group_add"][0] and "libusb-1.0-0" in dockerfile
    group = re.search(r"groupadd --gid (\d+)", dockerfile)[1]
    assert f"chgrp -R {group} /config" in services["prepare"]["command"]
    default_stage = re.search(r"A plain build gives the `(\w+)` image", dockerfile)[1]
    assert re.findall(r"^FROM .* AS (\w+)", dockerfile, re.M)[-1] == default_stage
