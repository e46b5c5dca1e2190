"""Delivery of mail and chat messages, with real servers on loopback."""

import json
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from service.alarms.lifecycle import Alarm
from service.config.plant import Plant, Recipient
from service.errors import SetupError, StoreError
from service.notifications.apprise_notifier import create_senders
from service.outputs import start_notifications
from service.storage.outbox import NotificationLog
from service.storage.store import open_store
from tests.service.protocols.line_files import create_feed
from tests.support.mail import MAIL_PASSWORD, run_mail_server
from tests.support.serving import create_certificate, wait_until

FITTER, ABSENT, BOSS = (f"{name}@plant.example" for name in ("fitter", "absent", "boss"))
JPEG = b"\xff\xd8 image"
pytestmark = pytest.mark.filterwarnings("ignore:Requiring AUTH", "ignore:Session.login_data")


@pytest.fixture(autouse=True)
def short_intervals(monkeypatch):
    monkeypatch.setattr("service.storage.delivery._POLL_INTERVAL_S", 0.01)
    monkeypatch.setattr("service.notifications.dispatcher._POLL_INTERVAL_S", 0.01)


@contextmanager
def run_notifications(directory, get_evidence=lambda _: JPEG, **settings):
    """Notifies the URL in `mail-url`. Yields the store, and a function that raises an alarm."""
    feed = create_feed()
    records = SimpleNamespace(get_evidence=get_evidence)
    line = SimpleNamespace(config=feed.snapshot.config, feed=feed, records=records)
    plant = Plant(notify={"crew": Recipient(url_file=directory / "mail-url", **settings)})

    def raise_alarm(alarm_id):
        raised_at = datetime.now(UTC) - timedelta(minutes=1)
        fields = {"kind": "joint_wear", "severity": "alarm", "message": f"joint {alarm_id}"}
        alarm = Alarm(id=alarm_id, raised_at=raised_at, **fields)
        feed.snapshot = replace(feed.snapshot, alarms=(*feed.snapshot.alarms, alarm))

    with open_store(directory / "data") as store, ExitStack() as stack:
        start_notifications([line], plant, store, "https://chain.example", stack)
        yield store, raise_alarm


def edit_url(directory, old, new):
    (directory / "mail-url").write_text((directory / "mail-url").read_text().replace(old, new))


def wait_for_alarms(server, mailbox, *alarm_ids):
    expected = [f"joint {alarm_id}" for alarm_id in alarm_ids]
    wait_until(lambda: len(server.list_subjects(mailbox)) >= len(expected))
    assert [subject.split(": ")[1] for subject in server.list_subjects(mailbox)] == expected


def test_refused_mailbox_delays_no_other_and_causes_no_repeat(tmp_path, caplog):
    with run_mail_server(tmp_path) as server:
        edit_url(tmp_path, FITTER, f"{ABSENT},{FITTER}&cc={BOSS}")
        server.refused_mailboxes.add(ABSENT)
        with run_notifications(tmp_path) as (store, raise_alarm):
            for alarm_id in 1, 2:
                raise_alarm(alarm_id)
                for mailbox in FITTER, BOSS:
                    wait_for_alarms(server, mailbox, *range(1, alarm_id + 1))
            wait_until(lambda: server.attempt_counts[ABSENT] > 3)
            assert store.outbox.count_pending() == {"to crew": 2}
        assert caplog.text.count(f"({ABSENT}): alarms wait to be sent") == 1
        server.refused_mailboxes.clear()
        with run_notifications(tmp_path) as (store, _):
            wait_until(lambda: store.outbox.count_pending() == {"to crew": 0})
    for mailbox in FITTER, ABSENT, BOSS:
        wait_for_alarms(server, mailbox, 1, 2)


def test_mail_is_sent_while_the_database_is_locked(tmp_path, monkeypatch):
    monkeypatch.setattr("service.storage.outbox._WRITE_TIMEOUT_S", 0.01)

    def get_evidence(alarm_id):
        raise StoreError("the database does not answer")

    with run_mail_server(tmp_path) as server:
        with (
            run_notifications(tmp_path, get_evidence) as (store, raise_alarm),
            closing(sqlite3.connect(tmp_path / "data/pinpitch.db", timeout=60)) as other_process,
        ):
            other_process.execute("BEGIN EXCLUSIVE")
            for alarm_id in 1, 2:
                raise_alarm(alarm_id)
                wait_for_alarms(server, FITTER, *range(1, alarm_id + 1))
            wait_until(lambda: store.outbox.count_pending() == {"to crew": 0})
            other_process.rollback()
            store.database.submit_write(lambda _: None).result(60)
        with run_notifications(tmp_path) as (_, raise_alarm):
            raise_alarm(3)
            wait_for_alarms(server, FITTER, 1, 2, 3)


def test_refused_content_blocks_no_later_mail(tmp_path):
    with run_mail_server(tmp_path) as server, run_notifications(tmp_path) as (_, raise_alarm):
        server.is_content_refused = lambda mail: (
            "joint 1" in mail["Subject"] or any(mail.iter_attachments())
        )
        raise_alarm(1)
        wait_until(lambda: server.attempt_counts[FITTER])
        raise_alarm(2)
        wait_for_alarms(server, FITTER, 2)


def test_unsent_reminder_is_replaced_by_the_next_one(tmp_path):
    received = []
    with open_store(tmp_path) as store:
        for number, action in enumerate(["raised", "reminder", "raised", "reminder"]):
            message = json.dumps({"action": action, "number": number})
            store.outbox.enqueue_notification(NotificationLog("crew", "line", {}), "line", message)
    with open_store(tmp_path) as store:
        store.outbox.start_delivery("crew", lambda _, text: received.append(json.loads(text)))
        wait_until(lambda: store.outbox.count_pending() == {"crew": 0})
    assert [message["number"] for message in received] == [0, 2, 3]


@pytest.mark.parametrize("tls_mode", ["starttls", "ssl"])
def test_mail_over_tls_checks_the_certificate_and_logs_in(tmp_path, tls_mode, caplog):
    create_certificate(tmp_path)
    ca_file = tmp_path / "cert.pem"
    with run_mail_server(tmp_path, tls_mode) as server:
        with run_notifications(tmp_path) as (_, raise_alarm):
            raise_alarm(1)
            wait_until(lambda: "certificate is not trusted" in caplog.text)
        edit_url(tmp_path, MAIL_PASSWORD, f"wrong{MAIL_PASSWORD}")
        with run_notifications(tmp_path, ca_file=ca_file):
            wait_until(lambda: "refuses the login with code 535" in caplog.text)
        assert not server.mails
        edit_url(tmp_path, "wrong", "")
        with run_notifications(tmp_path, ca_file=ca_file):
            wait_for_alarms(server, FITTER, 1)
    assert next(server.mails[0].iter_attachments()).get_content() == JPEG
    assert "s3cret" not in caplog.text


def test_password_is_not_sent_to_a_server_without_tls(tmp_path, caplog):
    with run_mail_server(tmp_path) as server:
        edit_url(tmp_path, "mailto://", "mailtos://chain:s3cret@")
        with run_notifications(tmp_path) as (_, raise_alarm):
            raise_alarm(1)
            wait_until(lambda: "STARTTLS extension not supported" in caplog.text)
    assert not server.attempt_counts


@pytest.mark.parametrize("url", ["mailtos://me:s3cret#x", "slack://s3cret/x", "mial://a:s3cret@b"])
def test_invalid_url_is_not_quoted(tmp_path, url, caplog):
    (tmp_path / "mail-url").write_text(url)
    with pytest.raises(SetupError, match="one Apprise URL") as error, run_notifications(tmp_path):
        pass
    assert "s3cret" not in f"{error.value} {caplog.text}"


def test_each_chat_target_has_its_own_sender(tmp_path):
    topics = []

    class NtfyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            topics.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["topic"])
            self.send_response_only(403 if topics[-1] == "closed" else 200)
            self.end_headers()

    report = json.dumps({"action": "weekly", "week": "2030-W01", "lines": []})
    with HTTPServer(("127.0.0.1", 0), NtfyHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"ntfy://127.0.0.1:{server.server_port}/closed/open?mode=private"
        (tmp_path / "url").write_text(url)
        senders = create_senders(Recipient(url_file=tmp_path / "url"), None)
        with pytest.raises(ConnectionError):
            senders["target 1"]("", report)
        senders["target 2"]("", report)
        server.shutdown()
    assert topics == ["closed", "open"]
