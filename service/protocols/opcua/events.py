"""Filters events and queues them for subscribed clients (OPC 10000-4, 7.7 and 7.22).

This replaces asyncua's event path, which gives each delivery a new EventId, matches `OfType`
without subtypes, and applies filters to RefreshStart and RefreshEnd.
"""

import fnmatch
import glob
import logging
import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from asyncua import Server, ua
from asyncua.common.events import Event
from asyncua.server.monitored_item_service import WhereClauseEvaluator

_LIKE_TOKEN = re.compile(r"\\.|\[[^]]+\]|.", re.DOTALL)
_GLOB_WILDCARDS = {"%": "*", "_": "?"}
_log = logging.getLogger("asyncua")  # a client's invalid filter is that client's error


def stamp_event(event: Event, time: datetime | None = None) -> Event:
    """Sets the EventId and the timestamps of `event`, and returns it. `time` defaults to now."""
    event.EventId = uuid4().bytes
    event.ReceiveTime = datetime.now(UTC)
    event.Time = time or event.ReceiveTime
    local_time = event.Time.astimezone().timetuple()
    offset_min = int(event.Time.astimezone().utcoffset().total_seconds() / 60)
    event.LocalTime = ua.TimeZoneDataType(offset_min, local_time.tm_isdst > 0)
    return event


class EventItem:
    """A client's monitored item for the events of one node."""

    def __init__(self, subscription: Any, item: Any) -> None:
        self._subscription = subscription
        self._item = item
        self.notifier_id: ua.NodeId = item.read_value_id.NodeId

    def accepts_event(self, event: Event, type_ids: Collection[ua.NodeId]) -> bool:
        """`type_ids` are the event's type and all its supertypes."""
        address_space = self._subscription.monitored_item_srv.aspace
        evaluator = _FilterEvaluator(address_space, self._item.filter.WhereClause, type_ids)
        return bool(evaluator.eval(event))

    async def enqueue_event(self, event: Event) -> None:
        item = self._item
        fields = event.to_event_fields(item.filter.SelectClauses)
        notification = ua.EventFieldList(item.client_handle, fields)
        await self._subscription.enqueue_event(
            item.monitored_item_id, notification, item.queue_size
        )


def list_event_items(
    server: Server, subscription_id: int | None = None, item_id: int | None = None
) -> list[EventItem]:
    """Returns the event items of all subscriptions, or only those with the given IDs."""
    subscriptions = server.iserver.subscription_service.subscriptions
    if subscription_id is None:
        return [item for each in subscriptions.values() for item in _iter_event_items(each, None)]
    if subscription_id not in subscriptions:
        raise ua.uaerrors.BadSubscriptionIdInvalid
    items = list(_iter_event_items(subscriptions[subscription_id], item_id))
    if item_id is not None and not items:
        raise ua.uaerrors.BadMonitoredItemIdInvalid
    return items


def _iter_event_items(subscription: Any, item_id: int | None) -> Iterator[EventItem]:
    for item in subscription.monitored_item_srv._monitored_items.values():
        is_enabled = item.mode != ua.MonitoringMode.Disabled
        is_selected = item_id in (None, item.monitored_item_id)
        if is_enabled and is_selected and isinstance(item.filter, ua.EventFilter):
            yield EventItem(subscription, item)


class _FilterEvaluator(WhereClauseEvaluator):  # type: ignore[misc]
    """Adds subtypes, `Like`, and operands with a nested path such as `ActiveState/Id`."""

    def __init__(
        self, address_space: Any, clause: ua.ContentFilter, type_ids: Collection[ua.NodeId]
    ) -> None:
        super().__init__(_log, address_space, clause)
        self._type_ids = type_ids

    def _eval_el(self, index: int, event: Event) -> Any:
        element = self.elements[index]
        if element.FilterOperator == ua.FilterOperator.OfType:
            return self._eval_op(element.FilterOperands[0], event) in self._type_ids
        return super()._eval_el(index, event)

    def _eval_op(self, operand: Any, event: Event) -> Any:
        if isinstance(operand, ua.SimpleAttributeOperand):
            value = event.to_event_fields([operand])[0].Value
        else:
            value = super()._eval_op(operand, event)
        return value.Text if isinstance(value, ua.LocalizedText) else value

    def _like_operator(self, text: str | None, pattern: str) -> bool:
        def to_glob(token: re.Match[str]) -> str:
            if token[0].endswith("]") and token[0].startswith("["):
                return token[0].replace("[^", "[!", 1)
            return _GLOB_WILDCARDS.get(token[0]) or glob.escape(token[0][-1])

        return text is not None and fnmatch.fnmatchcase(text, _LIKE_TOKEN.sub(to_glob, pattern))
