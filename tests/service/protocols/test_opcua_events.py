"""Event filters and ConditionRefresh, with asyncua's client and a line that has no worker."""

from contextlib import closing, contextmanager
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from asyncua import ua
from asyncua.sync import Client

from service.alarms.lifecycle import Alarm
from service.config.plant import OpcUa
from service.protocols.opcua.server import OpcUaService
from tests.service.protocols.line_files import create_feed
from tests.support.serving import TIMEOUT_S, find_free_port, wait_until

NOW = datetime(2030, 1, 1, tzinfo=UTC)
WEAR = Alarm(id=1, kind="joint_wear", severity="alarm", message="link 3 is long", raised_at=NOW)
FAULT = Alarm(id=2, kind="cannot_see", severity="fault", message="no frames", raised_at=NOW)
START, END = "Refresh started", "Refresh completed"
Operator = ua.FilterOperator


@pytest.fixture(scope="module")
def feed():
    """WEAR stands from before a restart, so the feed has no event for it."""
    return create_feed(WEAR)


@pytest.fixture(scope="module")
def client(feed, tmp_path_factory):
    settings = OpcUa(port=find_free_port(), insecure=True)
    directory = tmp_path_factory.mktemp("opcua")
    with (
        closing(OpcUaService([(feed, None)], "127.0.0.1", settings, None, directory)),
        Client(f"opc.tcp://127.0.0.1:{settings.port}/pinpitch/", timeout=TIMEOUT_S) as client,
    ):
        yield client


def make_operand(path):
    names = [ua.QualifiedName(name) for name in path.split("/")]
    return ua.SimpleAttributeOperand(ua.NodeIds.BaseEventType, names, ua.AttributeIds.Value)


def make_filter(operator, *operands):
    """The last operand is a literal, and one before it is a field's path."""
    *paths, literal = operands
    operands = [*map(make_operand, paths), ua.LiteralOperand(ua.Variant.from_python(literal))]
    fields = "EventId", "EventType", "Message", "ConditionClassId", "Quality", "Comment"
    clause = ua.ContentFilter([ua.ContentFilterElement(operator, operands)])
    return ua.EventFilter(list(map(make_operand, fields)), clause)


@contextmanager
def subscribe(client, *event_filters):
    """Yields the list of received events, the items' IDs, and a function that refreshes."""
    events = []
    subscription = client.create_subscription(20, SimpleNamespace(event_notification=events.append))
    item_ids = [
        subscription.subscribe_events_with_filter(ua.NodeIds.Server, event_filter)
        for event_filter in event_filters
    ]

    def refresh(item_id=None):
        events.clear()
        call_refresh(client, subscription.aio_obj.subscription_id, item_id)
        wait_until(lambda: END in get_messages(events))
        return list(events)

    yield events, item_ids, refresh
    subscription.delete()


def call_refresh(client, subscription_id, item_id=None):
    method_id = getattr(ua.NodeIds, f"ConditionType_ConditionRefresh{'2' if item_id else ''}")
    arguments = [ua.Variant.uint32(value) for value in (subscription_id, item_id) if value]
    client.get_node(ua.NodeIds.ConditionType).call_method_with_variants(method_id, arguments)


def get_messages(events):
    return [event.Message.Text for event in events]


@pytest.mark.parametrize(
    ("clause", "is_match"),
    [
        ((Operator.OfType, ua.NodeIds.ConditionType), True),
        ((Operator.OfType, ua.NodeIds.AlarmConditionType), True),
        ((Operator.OfType, ua.NodeIds.BaseEventType), True),
        ((Operator.OfType, ua.NodeIds.LimitAlarmType), False),
        ((Operator.Equals, "ActiveState/Id", True), True),
        ((Operator.Equals, "AckedState/Id", True), False),
        ((Operator.GreaterThan, "Severity", 800), True),
        ((Operator.Like, "Message", "l_nk [1-3]%"), True),
        ((Operator.Like, "Message", "link [^1-3]%"), False),
        ((Operator.Like, "SourceName", "*"), False),
    ],
)
def test_filter_applies_to_alarms_but_not_to_refresh_markers(client, clause, is_match):
    with subscribe(client, make_filter(*clause)) as (_, _, refresh):
        assert get_messages(refresh()) == [START, *[WEAR.message] * is_match, END]


def test_refresh_repeats_the_latest_event_with_its_id(client, feed):
    event_filter = make_filter(Operator.OfType, ua.NodeIds.ConditionType)
    with subscribe(client, event_filter) as (events, _, refresh):
        wear_event = refresh()[1]
        feed.publish_event("alarm", FAULT)
        fault_event = wait_until(lambda: events[3:])[0]
        assert [event.EventId for event in refresh()[1:-1]] == [
            wear_event.EventId,
            fault_event.EventId,
        ]
        feed.publish_event("alarm", FAULT.model_copy(update={"cleared_at": NOW}))
        assert wait_until(lambda: events[4:])[0].EventId != fault_event.EventId
        assert get_messages(refresh()) == [START, WEAR.message, END]
    assert wear_event.ConditionClassId == ua.NodeIds.MaintenanceConditionClassType
    assert wear_event.Quality.is_good() and wear_event.Comment is not None


def test_refresh_is_limited_to_a_valid_subscription_and_item(client):
    event_filter = make_filter(Operator.OfType, ua.NodeIds.ConditionType)
    with subscribe(client, event_filter, event_filter) as (_, item_ids, refresh):
        assert [event.server_handle for event in refresh(item_ids[1])] == [item_ids[1]] * 3
        with pytest.raises(ua.uaerrors.BadMonitoredItemIdInvalid):
            refresh(1)
    with pytest.raises(ua.uaerrors.BadSubscriptionIdInvalid):
        call_refresh(client, 1)
