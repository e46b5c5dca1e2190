"""The plant protocols of one running service, against real clients and a real broker on loopback.

The tests share the service and run in this file's order. The last one kills it.
"""

import asyncio
import json
import os
import re
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest
from asyncua import Client, ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.sync import Client as SyncClient
from cryptography.x509.oid import ExtendedKeyUsageOID
from prometheus_client.parser import text_string_to_metric_families

from service.config.line import load_line
from service.config.plant import Mqtt, OpcUa
from service.protocols.mqtt import MqttService
from service.protocols.opcua.server import OpcUaService
from service.runtime.feed import Feed
from service.runtime.history import SYSTEM_ACTOR
from service.runtime.signals import SIGNALS
from service.runtime.snapshot import Snapshot
from tests.service.protocols.line_files import copy_line_file
from tests.support.serving import (
    AUTH,
    TOKEN,
    create_certificate,
    find_free_port,
    find_tool,
    serve_line,
    wait_until,
)
from tests.support.webhooks import WEBHOOK_TOKEN, run_webhook_receiver

pytestmark = pytest.mark.live

ROOT = Path(__file__).parents[3]
TIMEOUT_S = 60
# A `running` of 0 expires after 5 s, so `idle` must fall sooner to show that a 1 was received.
BEFORE_EXPIRY_S = 3
CONSTANT_SIGNALS = [
    *("valid", "ok", "permit", "warning", "alarm", "fault", "idle", "simulated", "mark"),
    *("ne107", "alarm_bits", "more_alarm_bits"),
]
WRITE_FUNCTION = 6
WRITE_EXCEPTION = 0x80 | WRITE_FUNCTION


def run_tool(name, *arguments):
    command = [find_tool(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S)


class Broker:
    """Mosquitto with TLS, which keeps its subscribers' sessions across a restart."""

    def __init__(self, directory):
        self.port = find_free_port()
        self._directory = directory
        (directory / "mosquitto.conf").write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nuser root\n"
            f"certfile {directory}/cert.pem\nkeyfile {directory}/key.pem\n"
            f"persistence true\npersistence_location {directory}/\n"
        )

    def start_process(self):
        command = [find_tool("mosquitto"), "-c", self._directory / "mosquitto.conf"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(lambda: self.subscribe_as_historian("-E").returncode == 0)

    def stop_process(self):
        self._process.terminate()
        self._process.wait()

    def subscribe_as_historian(self, *options):
        """Subscribes to the alarms in a persistent session, which queues them between calls."""
        session = "-c", "-i", "historian", "-q", 1
        return self._run_client("mosquitto_sub", "pinpitch/line/alarm", *session, *options)

    def publish_running(self, payload, *options, prefix="pinpitch"):
        arguments = f"{prefix}/line/running", "-q", 1, "-m", payload, *options
        self._run_client("mosquitto_pub", *arguments).check_returncode()

    def read_state(self, prefix="pinpitch"):
        return json.loads(self._run_client("mosquitto_sub", f"{prefix}/line/state", "-C", 1).stdout)

    def _run_client(self, program, topic, *options):
        server = "-h", "localhost", "-p", self.port, "--cafile", self._directory / "cert.pem"
        return run_tool(program, *server, "-t", topic, *options)


def create_opcua_client(site, username="admin", password=TOKEN):
    url = f"opc.tcp://127.0.0.1:{site.opcua_port}/pinpitch/"
    client = SyncClient(url, timeout=TIMEOUT_S)
    client.application_uri = "urn:test"
    client.set_security_string(
        f"Basic256Sha256,SignAndEncrypt,{site.directory}/client.der,{site.directory}/client.pem"
    )
    client.set_user(username)
    client.set_password(password)
    return client


def create_opcua_user(site, name, role):
    """Creates a token, and returns a client that logs in with it."""
    response = site.service.post(f"{site.service.url}/api/v1/tokens", {"name": name, "role": role})
    return create_opcua_client(site, name, response.json()["token"])


def get_line_node(client, path):
    return client.get_node(ua.NodeId.string(f"line/{path}", 2))


@pytest.fixture(scope="module")
def site(tmp_path_factory, worn_line):
    """A service with every protocol but EtherNet/IP, whose chain has two wear warnings."""
    directory = tmp_path_factory.mktemp("plant")
    create_certificate(directory)
    client_files = directory / "client.pem", directory / "client.der"
    usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
    asyncio.run(
        setup_self_signed_certificate(*client_files, "urn:test", socket.gethostname(), usages, {})
    )
    (directory / "hook-token").write_text(f"{WEBHOOK_TOKEN}\r\n")
    site = SimpleNamespace(
        directory=directory,
        line_path=copy_line_file(worn_line, directory, fps=5),
        modbus_port=find_free_port(),
        opcua_port=find_free_port(),
        broker=Broker(directory),
    )
    with ExitStack() as stack:
        site.webhook = stack.enter_context(run_webhook_receiver())
        site.broker.start_process()
        stack.callback(site.broker.stop_process)
        site.systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        site.systemd.bind(f"\0pinpitch-{os.getpid()}")
        (plant_path := directory / "plant.toml").write_text(
            f'[modbus]\nport = {site.modbus_port}\nwrite_addresses = ["127.0.0.2"]\n'
            f"[opcua]\nport = {site.opcua_port}\n"
            f'[mqtt]\nhost = "localhost"\nport = {site.broker.port}\n'
            'ca_file = "cert.pem"\ninputs = true\n'
            f'[webhook]\nurl = "{site.webhook.url}"\ntoken_file = "hook-token"\n'
        )
        environment = {"NOTIFY_SOCKET": f"@pinpitch-{os.getpid()}"}
        site.service = stack.enter_context(
            serve_line(site.line_path, directory / "data", "--plant", plant_path, env=environment)
        )
        site.opcua = stack.enter_context(create_opcua_client(site))
        site.service.wait_for_signals(ok=1, warning=1, alarm_bits=3)
        yield site


def run_mbpoll(site, *options, values=()):
    """Reads registers, or writes `values` to them, from an address that is not listed."""
    common = "-0", "-1", "-B", "-o", 10, "-p", site.modbus_port
    return run_tool("mbpoll", *common, *options, "127.0.0.1", *values)


def read_registers(site, *options):
    output = run_mbpoll(site, *options).stdout
    return list(map(float, re.findall(r"^\[\d+\]:\s+(?:\d+ \()?(-?[\d.]+)", output, re.M)))


def write_register(site, register, value):
    """Writes from the listed address, and returns the response's function code."""
    server = "127.0.0.1", site.modbus_port
    with socket.create_connection(server, TIMEOUT_S, ("127.0.0.2", 0)) as connection:
        connection.sendall(struct.pack(">HHHBBHH", 1, 0, 6, 1, WRITE_FUNCTION, register, value))
        return connection.recv(12)[7]


def read_modbus(site, table="4"):
    names = [name for name, signal in SIGNALS.items() for _ in range(1 + signal.wide)]
    values = read_registers(site, "-t", table, "-r", 2, "-c", len(names))
    return dict(zip(names, values, strict=True))


def read_opcua(site):
    values = site.opcua.read_attributes([get_line_node(site.opcua, name) for name in SIGNALS])
    return {name: value.Value.Value for name, value in zip(SIGNALS, values, strict=True)}


def read_fixed_width_text(site):
    text = site.service.http.get("plc.txt").text
    return {name: int(text[8 * index : 8 * index + 7]) for index, name in enumerate(SIGNALS)}


def read_prometheus(site):
    text = site.service.http.get(f"{site.service.url}/metrics").text
    values = {
        family.name.removeprefix("pinpitch_"): family.samples[0].value
        for family in text_string_to_metric_families(text)
    }
    return values | {
        "elongation_bp": 1e4 * values["elongation_ratio"],
        "alarm_bits": values["alarm_mask"],
        "more_alarm_bits": values["more_alarm_mask"],
    }


SIGNAL_READERS = [
    read_modbus,
    partial(read_modbus, table="3"),
    read_opcua,
    read_fixed_width_text,
    read_prometheus,
    lambda site: site.broker.read_state(),
]


def wait_for_signals(site, read_signals, **expected):
    """Returns the signals of one protocol, once they have the `expected` values."""
    return wait_until(
        lambda: expected.items() <= (signals := read_signals(site)).items() and signals
    )


def get_worker_pid(site):
    return site.service.get_state()["worker"]["pid"]


def test_systemd_receives_ready_and_watchdog_notifications(site):
    site.systemd.settimeout(TIMEOUT_S)
    assert [site.systemd.recv(99), site.systemd.recv(99)] == [b"READY=1", b"WATCHDOG=1"]


def test_all_protocols_agree_with_rest(site):
    for read_signals in SIGNAL_READERS:
        rest = site.service.wait_for_signals(ok=1)
        expected = {name: rest[name] for name in CONSTANT_SIGNALS}
        signals = wait_for_signals(site, read_signals, **expected)
        assert signals["elongation_bp"] == pytest.approx(rest["elongation_bp"], abs=8)
    assert read_registers(site, "-r", 0, "-c", 2) == [1, -12345]
    assert read_registers(site, "-t", "4:float", "-r", 48) == [123.456]
    assert read_registers(site, "-t", "4:int", "-r", 16)[0] in range(12)
    unit = get_line_node(site.opcua, "elongation_bp").get_child_from_string("0:EngineeringUnits")
    assert unit.read_value().DisplayName.Text == "0.01 %"


def test_metrics_and_alert_rules_pass_promtool(site):
    text = site.service.http.get(f"{site.service.url}/metrics").text
    subprocess.run([find_tool("promtool"), "check", "metrics"], input=text, text=True, check=True)
    run_tool("promtool", "test", "rules", ROOT / "tests/support/alerts.test.yml").check_returncode()
    for name in "alerts.yml", "grafana-dashboard.json":
        used_metrics = re.findall(r"pinpitch_\w+", (ROOT / "deploy" / name).read_text())
        assert set(used_metrics) <= set(re.findall(r"pinpitch_\w+", text))


def write_opcua_running(client, value, variant_type=None):
    get_line_node(client, "running").write_value(value, variant_type)


RUNNING_WRITERS = {
    "rest": lambda site, value: site.service.post("running", {"running": value}),
    "rest-bool": lambda site, value: site.service.post("running", {"running": bool(value)}),
    "modbus": lambda site, value: write_register(site, 102, value),
    "opcua": lambda site, value: write_opcua_running(site.opcua, value, ua.VariantType.Int32),
    "opcua-bool": lambda site, value: write_opcua_running(site.opcua, bool(value)),
    "mqtt": lambda site, value: site.broker.publish_running(value),
}


@pytest.mark.parametrize("protocol", RUNNING_WRITERS)
def test_every_write_of_running_applies_and_none_is_audited(site, protocol):
    def list_client_entries():
        """The line adds entries of its own at any time, as when it numbers its links."""
        return [e for e in site.service.get("audit")["items"] if e["actor"] != SYSTEM_ACTOR]

    audit_trail = list_client_entries()
    write_running = RUNNING_WRITERS[protocol]
    write_running(site, 0)
    site.service.wait_for_signals(idle=1, permit=1)
    RUNNING_WRITERS["modbus" if "rest" in protocol else "rest"](site, 1)
    site.service.wait_for_signals(BEFORE_EXPIRY_S, idle=0)
    write_running(site, 0)  # this protocol's previous value, so there is no edge
    site.service.wait_for_signals(idle=1)
    write_running(site, 1)
    site.service.wait_for_signals(BEFORE_EXPIRY_S, idle=0, permit=1)
    assert list_client_entries() == audit_trail


def test_running_is_rejected_from_a_viewer_or_unlisted_address_or_with_an_invalid_value(site):
    for value in 2, -1, "0", 0.5, None:
        assert site.service.post("running", {"running": value}).status_code == 422
    assert "Illegal function" in run_mbpoll(site, "-r", 102, values=[0]).stderr
    assert write_register(site, 102, 2) == WRITE_EXCEPTION
    site.broker.publish_running("off")
    running_node = get_line_node(site.opcua, "running")
    uncertain = ua.StatusCode(ua.StatusCodes.UncertainLastUsableValue)
    for data_value, expected_error in (
        (ua.DataValue.from_python(2), ua.uaerrors.BadOutOfRange),
        (ua.DataValue.from_python("0"), ua.uaerrors.BadTypeMismatch),
        (ua.DataValue(ua.Variant.int64(0), uncertain), ua.uaerrors.BadOutOfRange),
    ):
        with pytest.raises(expected_error):
            running_node.write_data_value(data_value)
    with (
        create_opcua_user(site, "viewer", "viewer") as viewer,
        pytest.raises(ua.uaerrors.BadUserAccessDenied),
    ):
        write_opcua_running(viewer, 0)
    assert site.service.get("plc")["idle"] == 0
    assert running_node.read_value() == 1
    with create_opcua_user(site, "operator", "operator") as operator:
        for read_signals in SIGNAL_READERS:
            wait_until(
                lambda read=read_signals: write_opcua_running(operator, 0) or read(site)["idle"]
            )
        write_opcua_running(operator, 1)
    site.service.wait_for_signals(idle=0)


def make_stub_lines(site):
    """Returns a list of one line without a worker, and the list of its `set_running` values."""
    running_values = []
    inputs = SimpleNamespace(set_running=running_values.append)
    return [(Feed(Snapshot(load_line(site.line_path))), inputs)], running_values


def test_mqtt_running_is_opt_in_and_ignores_retained_messages(site):
    site.broker.publish_running(0, "-r", prefix="other")
    ca_file = site.directory / "cert.pem"
    settings = {
        "host": "localhost",
        "port": site.broker.port,
        "ca_file": ca_file,
        "prefix": "other",
    }
    disabled_lines, disabled_values = make_stub_lines(site)
    enabled_lines, enabled_values = make_stub_lines(site)
    with closing(MqttService(disabled_lines, Mqtt(**settings))):
        site.broker.read_state("other")  # waits until it is connected
        with closing(MqttService(enabled_lines, Mqtt(**settings, inputs=True))):
            wait_until(lambda: site.broker.publish_running(1, prefix="other") or enabled_values)
    assert set(enabled_values) == {True}
    assert disabled_values == []


def test_insecure_opcua_server_rejects_running(site, tmp_path):
    lines, running_values = make_stub_lines(site)
    settings = OpcUa(port=find_free_port(), insecure=True)
    with (
        closing(OpcUaService(lines, "127.0.0.1", settings, None, tmp_path)),
        SyncClient(f"opc.tcp://127.0.0.1:{settings.port}/pinpitch/", timeout=TIMEOUT_S) as client,
    ):
        with pytest.raises(ua.uaerrors.BadNotWritable):
            write_opcua_running(client, 0, ua.VariantType.Int32)
        with pytest.raises(ua.uaerrors.BadUserAccessDenied):
            acknowledge_condition(client, ua.NodeId.string("line", 2), b"")
    assert not running_values


def test_test_mode_shows_on_every_protocol_and_raises_no_alarm(site):
    service = site.service
    alarm_ids = [alarm["id"] for alarm in service.list_alarms()]
    assert service.http.post("test").status_code == 401
    service.post("test", {"step_s": 30}).raise_for_status()
    for read_signals in SIGNAL_READERS:
        wait_for_signals(site, read_signals, test_step=1)
    wait_until(lambda: get_line_node(site.opcua, "message").read_value() == "TEST MODE")
    assert service.post("test").status_code == 409
    service.http.delete("test", headers=AUTH).raise_for_status()
    assert service.get("plc")["test_step"] == 0
    service.post("test", {"step_s": 0.1}).raise_for_status()
    wait_until(lambda: service.list_audit_entries("test_finished"))
    assert [alarm["id"] for alarm in service.list_alarms()] == alarm_ids


def test_opcua_serves_booleans_and_the_most_severe_message(site):
    wait_until(lambda: "% long" in get_line_node(site.opcua, "message").read_value())
    assert get_line_node(site.opcua, "bits/ok").read_value() is True
    assert get_line_node(site.opcua, "bits/alarm").read_value() is False


def refresh_conditions(client, source_id=ua.NodeIds.Server):
    """Returns the events of a ConditionRefresh, for a client that knows only the standard types."""
    events = []
    subscription = client.create_subscription(50, SimpleNamespace(event_notification=events.append))
    marker_types = ua.NodeIds.RefreshStartEventType, ua.NodeIds.RefreshEndEventType
    subscription.subscribe_events(source_id, [ua.NodeIds.AlarmConditionType, *marker_types])
    arguments = [ua.Variant.uint32(subscription.aio_obj.subscription_id)]
    client.get_node(ua.NodeIds.ConditionType).call_method_with_variants(
        ua.NodeIds.ConditionType_ConditionRefresh, arguments
    )
    wait_until(lambda: events and events[-1].EventType == ua.NodeIds.RefreshEndEventType)
    subscription.delete()
    return events


def acknowledge_condition(client, condition_id, event_id):
    method_id = ua.NodeIds.AcknowledgeableConditionType_Acknowledge
    client.get_node(condition_id).call_method(method_id, event_id, ua.LocalizedText("seen"))


@pytest.mark.parametrize("source", ["i=2253", "ns=2;s=line"])
def test_condition_refresh_sends_the_standing_alarms(site, source):
    start, *conditions, end = refresh_conditions(site.opcua, ua.NodeId.from_string(source))
    assert start.EventType == ua.NodeIds.RefreshStartEventType
    assert end.EventType == ua.NodeIds.RefreshEndEventType
    assert {event.ConditionName for event in conditions} == {"chain_wear", "section_wear"}
    assert all(event.Retain and vars(event)["ActiveState/Id"] for event in conditions)


def test_only_an_operator_acknowledges_a_condition(site):
    conditions = refresh_conditions(site.opcua)[1:-1]
    (event,) = [event for event in conditions if event.ConditionName == "section_wear"]
    with (
        create_opcua_user(site, "hmi", "viewer") as viewer,
        pytest.raises(ua.uaerrors.BadUserAccessDenied),
    ):
        acknowledge_condition(viewer, event.NodeId, event.EventId)
    with pytest.raises(ua.uaerrors.BadEventIdUnknown):
        acknowledge_condition(site.opcua, event.NodeId, b"another event")
    acknowledge_condition(site.opcua, event.NodeId, event.EventId)
    (entry,) = wait_until(lambda: site.service.list_audit_entries("acknowledged"))
    assert (entry["actor"], entry["comment"]) == ("admin", "seen")
    with pytest.raises(ua.uaerrors.BadConditionBranchAlreadyAcked):
        acknowledge_condition(site.opcua, event.NodeId, event.EventId)


def test_modbus_accepts_writes_only_from_listed_addresses(site):
    assert "Illegal function" in run_mbpoll(site, "-r", 100, values=[1]).stderr
    assert write_register(site, 4, 1) == WRITE_EXCEPTION
    assert not site.service.list_alarms(kind="chain_wear", acknowledged=True)
    assert write_register(site, 100, 1) == WRITE_FUNCTION
    assert site.service.list_alarms(kind="chain_wear")[0]["acknowledged_by"] == "modbus 127.0.0.2"


def test_opcua_index_pulse_is_edge_triggered(site):
    wait_until(lambda: site.service.get_state()["identity"]["certain"])
    for value in True, True, False:
        get_line_node(site.opcua, "index").write_value(value)
    assert [
        entry["actor"] for entry in wait_until(lambda: site.service.list_audit_entries("indexed"))
    ] == ["admin"]


def test_opcua_requires_encryption_and_an_active_token(site):
    async def log_in_unencrypted(identity):
        """Ignores the server's endpoints, and logs in on the channel that is for discovery."""
        client = Client(f"opc.tcp://127.0.0.1:{site.opcua_port}/pinpitch/", TIMEOUT_S)
        await client.connect_socket()
        try:
            await client.send_hello()
            await client.open_secure_channel()
            await client.uaclient.create_session(
                ua.CreateSessionParameters(RequestedSessionTimeout=10_000)
            )
            await client.uaclient.activate_session(
                ua.ActivateSessionParameters(UserIdentityToken=identity)
            )
        finally:
            client.disconnect_socket()

    for identity in (
        ua.AnonymousIdentityToken(),
        ua.UserNameIdentityToken(UserName="admin", Password=TOKEN.encode()),
    ):
        with pytest.raises(ua.uaerrors.BadSecurityPolicyRejected):
            asyncio.run(log_in_unencrypted(identity))
    with (
        pytest.raises(ua.uaerrors.BadUserAccessDenied),
        create_opcua_client(site, "admin", "wrong"),
    ):
        pass
    with create_opcua_user(site, "scada", "viewer") as client:
        ok_node = get_line_node(client, "ok")
        assert ok_node.read_value() == 1
        with pytest.raises(ua.uaerrors.BadNotWritable):
            ok_node.write_value(0, ua.VariantType.Int32)
        site.service.http.delete(f"{site.service.url}/api/v1/tokens/scada", headers=AUTH)
        with pytest.raises(ua.uaerrors.BadUserAccessDenied):
            ok_node.read_value()


def test_every_protocol_shows_a_killed_worker(site):
    events = []
    handler = SimpleNamespace(event_notification=events.append)
    event_type = site.opcua.nodes.base_event_type.get_child_from_string("2:ChainAlarmEventType")
    subscription = site.opcua.create_subscription(50, handler)
    subscription.subscribe_events(ua.NodeIds.Server, [event_type.nodeid])
    site.service.post("test", {"step_s": 30}).raise_for_status()
    os.kill(killed_pid := get_worker_pid(site), signal.SIGKILL)
    # The replacement is suspended, so that the fault lasts until every protocol has been read.
    new_pid = wait_until(lambda: (pid := get_worker_pid(site)) != killed_pid and pid)
    os.kill(new_pid, signal.SIGSTOP)
    try:
        site.service.wait_for_fault(permit=0)
        for read_signals in SIGNAL_READERS:
            wait_for_signals(site, read_signals, ok=0, permit=0, test_step=0)
    finally:
        os.kill(new_pid, signal.SIGCONT)
    assert "true alarm or fault" in site.service.list_audit_entries("test_stopped")[0]["detail"]
    fault_events = wait_until(lambda: [event for event in events if event.Kind == "cannot_see"])
    assert fault_events[0].SourceName == "line"
    site.service.wait_for_signals(ok=1)


def test_alarm_raised_during_an_outage_of_the_receivers_is_delivered_afterwards(site):
    site.broker.stop_process()
    site.webhook.get_status = lambda _: 503
    os.kill(worker_pid := get_worker_pid(site), signal.SIGSTOP)
    site.service.wait_for_signals(fault=1)
    (alarm,) = site.service.list_alarms(kind="cannot_see", active=True)
    elongation_node = get_line_node(site.opcua, "elongation_bp")
    wait_until(
        lambda: elongation_node.read_data_value(raise_on_bad_status=False).StatusCode.is_bad()
    )
    os.kill(worker_pid, signal.SIGCONT)
    site.service.wait_for_signals(ok=1)
    site.broker.start_process()
    site.webhook.get_status = lambda _: 204

    def get_actions(messages):
        return [message["action"] for message in messages if message["alarm"]["id"] == alarm["id"]]

    wait_until(lambda: get_actions(site.webhook.accepted) == ["raised", "cleared"])
    assert len({UUID(message["event"]) for message in site.webhook.accepted}) >= 2
    mqtt_messages = []

    def receive_mqtt_actions():
        output = site.broker.subscribe_as_historian("-W", 1).stdout
        mqtt_messages.extend(map(json.loads, output.splitlines()))
        return get_actions(mqtt_messages)

    wait_until(lambda: receive_mqtt_actions()[-2:] == ["raised", "cleared"])


def test_last_will_replaces_a_healthy_retained_state(site):
    wait_until(lambda: {"ok": 1, "permit": 1}.items() <= site.broker.read_state().items())
    site.service.process.kill()
    last_will = wait_until(lambda: (state := site.broker.read_state())["ok"] == 0 and state)
    assert (last_will["online"], last_will["permit"]) == (False, 0)
