"""Delivery to a webhook receiver that rejects some messages."""

import json

import pytest

from service.config.plant import Webhook
from service.notifications.webhook import WebhookSender
from service.storage.store import open_store
from tests.support.serving import wait_until
from tests.support.webhooks import WEBHOOK_TOKEN, run_webhook_receiver


@pytest.fixture
def statuses():
    """The receiver's status codes by message name. It accepts every other message."""
    return {}


@pytest.fixture
def receiver(statuses):
    with run_webhook_receiver() as receiver:
        receiver.get_status = lambda message: statuses.get(message["name"], 204)
        yield receiver


@pytest.fixture
def store(tmp_path, receiver):
    (token_path := tmp_path / "token").write_text(WEBHOOK_TOKEN)
    sender = WebhookSender(Webhook(url=receiver.url, token_file=token_path))
    with pytest.MonkeyPatch.context() as patch, open_store(tmp_path, ["webhook"]) as store:
        patch.setattr("service.storage.delivery._POLL_INTERVAL_S", 0.01)
        store.outbox.start_delivery("webhook", sender.send_alarm)
        yield store


def enqueue_message(store, alarm_id, name):
    message = json.dumps({"name": name, "alarm": {"id": alarm_id, "severity": "alarm"}})
    store.database.submit_write(store.outbox.enqueue_alarm_change("line", message)).result(60)


def get_names(messages):
    return [message["name"] for message in messages]


@pytest.fixture
def retry_interval_s(request, monkeypatch):
    monkeypatch.setattr("service.storage.delivery._MIN_REJECTED_BACKOFF_S", request.param)


@pytest.mark.parametrize("retry_interval_s", [3600], indirect=True)
def test_rejected_message_blocks_no_other_and_never_follows_a_newer_one(
    retry_interval_s, store, receiver, statuses
):
    statuses |= {"1 raised": 422, "2 raised": 404}
    for alarm_id in 1, 2, 3:
        enqueue_message(store, alarm_id, f"{alarm_id} raised")
    wait_until(lambda: get_names(receiver.accepted) == ["3 raised"])
    wait_until(lambda: store.outbox.count_pending() == {"webhook": 2})
    del statuses["2 raised"]
    for alarm_id in 1, 2:
        enqueue_message(store, alarm_id, f"{alarm_id} cleared")
    wait_until(lambda: store.outbox.count_pending() == {"webhook": 0})
    assert get_names(receiver.accepted) == ["3 raised", "1 cleared", "2 raised", "2 cleared"]


@pytest.mark.parametrize("retry_interval_s", [0.05], indirect=True)
def test_rejected_message_is_retried_and_authentication_failure_keeps_the_order(
    retry_interval_s, store, receiver, statuses
):
    statuses |= {"first": 400, "second": 401}
    for alarm_id, name in enumerate(["first", "second", "third"]):
        enqueue_message(store, alarm_id, name)
    wait_until(lambda: get_names(receiver.received).count("second") > 1)
    assert "third" not in get_names(receiver.received)
    del statuses["second"]
    wait_until(lambda: get_names(receiver.accepted) == ["second", "third"])
    statuses.clear()
    wait_until(lambda: get_names(receiver.accepted) == ["second", "third", "first"])
    wait_until(lambda: store.outbox.count_pending() == {"webhook": 0})
