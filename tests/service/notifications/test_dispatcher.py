"""Notifications, with a real SMTP server and a webhook receiver on loopback."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from service.alarms.lifecycle import Alarm
from service.config.calibration import save_calibration
from service.config.line import load_line
from service.config.plant import Recipient
from service.notifications import dispatcher
from service.notifications.apprise_notifier import create_senders
from service.notifications.dispatcher import (
    NotificationDispatcher,
    get_alarm_key,
    select_due_alarms,
)
from service.runtime.snapshot import Snapshot
from service.storage.store import open_store
from tests.support.images import create_line_and_chain, expect_cli_error
from tests.support.mail import get_text, run_mail_server
from tests.support.serving import (
    format_tlsimu_table,
    get_camera_hook_env,
    serve_line,
    set_camera_images,
    wait_until,
)
from tests.support.webhooks import WEBHOOK_TOKEN, run_webhook_receiver

NOW = datetime(2030, 1, 1, tzinfo=UTC)


def make_alarm(alarm_id, severity, age_s, **fields):
    kind = "cannot_see" if severity == "fault" else "joint_wear"
    time = NOW - timedelta(seconds=age_s)
    return Alarm(kind=kind, severity=severity, message="", id=alarm_id, raised_at=time, **fields)


@pytest.mark.parametrize(
    ("alarms", "notification_age_s", "expected"),
    [
        ([make_alarm(1, "fault", 200)], None, None),
        ([make_alarm(1, "fault", 400)], None, ("raised", [1])),
        ([make_alarm(1, "warning", 400)], None, None),
        ([make_alarm(1, "alarm", 1)], None, None),
        (
            [make_alarm(1, "fault", 9), make_alarm(2, "alarm", 4), make_alarm(3, "alarm", 1)],
            None,
            ("raised", [2, 3]),
        ),
        ([make_alarm(1, "alarm", 900)], 500, None),
        ([make_alarm(1, "alarm", 900)], 700, ("reminder", [1])),
        ([make_alarm(1, "alarm", 900, acknowledged_at=NOW)], 700, None),
        ([make_alarm(1, "alarm", 900, shelved_until=NOW)], 700, None),
    ],
)
def test_select_due_alarms(alarms, notification_age_s, expected):
    notified_at = {}
    if notification_age_s:
        notified_at[get_alarm_key(alarms[0])] = NOW - timedelta(seconds=notification_age_s)
    recipient = Recipient(url_file=__file__, severities=["alarm", "fault"], remind_min=10)
    due = select_due_alarms(alarms, notified_at, recipient, NOW)
    assert (due and (due[0], [alarm.id for alarm in due[1]])) == expected


class PollCountingFeed:
    def __init__(self, config):
        self.id = config.id
        self.poll_count = 0
        self._snapshot = Snapshot(config)

    @property
    def snapshot(self):
        self.poll_count += 1
        return self._snapshot


def test_weekly_report_is_sent_once_across_restarts(tmp_path, monkeypatch):
    monkeypatch.setattr(dispatcher, "_FIRST_REPORT_DELAY_S", 0)
    monkeypatch.setattr(dispatcher, "_POLL_INTERVAL_S", 0.01)
    config = load_line(create_line_and_chain(tmp_path, 256)[0])

    def run_service(recipient):
        feed = PollCountingFeed(config)
        audiences = {"to boss": recipient}
        with open_store(tmp_path / "data") as store:
            outbox = store.outbox
            outbox.start_group_delivery("to boss", create_senders(recipient, None), 1)
            url = "https://chain.example"
            with closing(NotificationDispatcher([feed], audiences, outbox, url)):
                wait_until(lambda: feed.poll_count > 3)
            store.database.submit_write(lambda _: None).result(60)
            wait_until(lambda: outbox.count_pending() == {"to boss": 0})

    with run_mail_server(tmp_path) as server:
        for _ in range(2):
            run_service(Recipient(url_file=tmp_path / "mail-url", weekly=True))
    (mail,) = server.mails
    assert "1 of 1 need attention" in mail["Subject"]
    assert "line (SIMULATED): not known to be OK" in get_text(mail)
    assert "https://chain.example/dashboard/#/lines/line/report" in get_text(mail)


def write_twin_lines(directory):
    """Writes the frames and line files of two strands, worn 1.2 % and 0.5 %, in one camera."""
    tables = format_tlsimu_table(1024) + 'trigger = "Software"\nfps = 12\n'
    near_path, near_chain = create_line_and_chain(directory, 1024, tables, elongation_pct=1.2)
    far_chain = create_line_and_chain(directory, 1024, tables, elongation_pct=0.5, seed=3)[1]
    frames = [near_chain.render_at_travel(index / 2).image for index in range(24)]
    for index, frame in enumerate(frames):
        frame[:420] = far_chain.render_at_travel(index / 2).image[330:750]
    set_camera_images(directory, *frames)
    calibration = load_line(near_path).calibration
    shifted_matrix = calibration.camera_matrix - np.outer([0, 330, 0], [0, 0, 1])
    save_calibration(directory / "far.json", replace(calibration, camera_matrix=shifted_matrix))
    text = near_path.read_text()
    near_path.write_text(text.replace("[chain]", "[chain]\nrun_px = [512, 625]"))
    chain_table = text.partition("[calibration]")[0]
    (far_path := directory / "far.toml").write_text(
        chain_table.replace("[chain]", '[chain]\nrun_px = [512, 295]\nasset = "CV-<7>"')
        + '[calibration]\nfile = "far.json"\n[camera]\nsource = "twin"\n[twin]\nline = "line"\n'
    )
    return near_path, far_path


@pytest.mark.live
def test_uneven_twin_strands_give_one_mail_one_work_order_and_a_reminder(tlsimu, tmp_path):
    near_path, far_path = write_twin_lines(tmp_path)
    assert "serve that line too" in expect_cli_error("serve", "--config", far_path)
    with run_mail_server(tmp_path) as server, run_webhook_receiver() as receiver:
        mails = server.mails
        (tmp_path / "hook-token").write_text(WEBHOOK_TOKEN)
        (tmp_path / "plant.toml").write_text(
            f'[webhook]\nurl = "{receiver.url}"\ntoken_file = "hook-token"\nsend = "new"\n'
            '[notify.fitters]\nurl_file = "mail-url"\nlines = ["far"]\nremind_min = 0.01\n'
        )
        options = "--config", near_path, "--plant", tmp_path / "plant.toml"
        with serve_line(
            far_path, tmp_path / "data", *options, env=get_camera_hook_env(tmp_path)
        ) as service:
            (alarm,) = wait_until(lambda: service.list_alarms(kind="twin_difference"))
            # Each strand's scale converges over some laps, and the next lap compares them again.
            lines_url = f"{service.url}/api/v1/lines"
            wait_until(lambda: all(line["u_pct"] < 0.2 for line in service.get(lines_url)["items"]))
            lap_count = len(service.get("laps")["items"])
            wait_until(lambda: len(service.get("laps")["items"]) >= lap_count + 2)
            far, near = service.get(lines_url)["items"]
            comparison = service.get("twin")
            difference_pct = far["elongation_pct"] - near["elongation_pct"]
            assert comparison["chain_pct"] == pytest.approx(difference_pct, abs=0.1)
            assert comparison["chain_pct"] == pytest.approx(-0.7, abs=0.15)
            assert len(comparison["sections_pct"]) == 12
            assert service.get("plc")["more_alarm_bits"] == 8
            wait_until(lambda: len(mails) >= 2 and receiver.accepted)
    assert mails[0]["Subject"].startswith("Warning on far (CV-<7>): this strand is 0.")
    assert mails[1]["Subject"].startswith("Not acknowledged yet")
    assert f"{service.url}/dashboard/#/lines/far/alarms" in get_text(mails[0])
    assert next(mails[0].iter_attachments()).get_content()[:2] == b"\xff\xd8"
    (order,) = receiver.accepted
    assert (order["asset"], order["action"]) == ("CV-<7>", "raised")
    assert order["alarm"]["id"] == alarm["id"]
