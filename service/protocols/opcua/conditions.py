"""Alarms as conditions (OPC 10000-9), which an alarm viewer can refresh and acknowledge."""

import asyncio
from dataclasses import dataclass, field

from asyncua import Node, Server, ua, uamethod
from asyncua.server.event_generator import EventGenerator

from service.alarms.lifecycle import Alarm
from service.maintenance.work import MAX_COMMENT_LENGTH
from service.protocols.inputs import Inputs
from service.protocols.opcua.access import AccessControl
from service.protocols.opcua.variables import NodeNames, make_node_names
from service.runtime.feed import Feed

_OPCUA_SEVERITIES = {"warning": 500, "fault": 700, "alarm": 900}
_EVENT_FIELDS = [
    ("AlarmId", ua.VariantType.Int32),
    ("Kind", ua.VariantType.String),
    ("State", ua.VariantType.String),
    ("Link", ua.VariantType.Int32),
]


@dataclass
class _LineSource:
    feed: Feed
    inputs: Inputs
    node: Node
    generators: list[EventGenerator]
    last_event_number: int = 0
    condition_nodes: dict[int, Node] = field(default_factory=dict)  # by alarm ID


class AlarmConditions:
    """Publishes the alarms of all lines, and implements ConditionRefresh and Acknowledge.

    asyncua's own ConditionRefresh is not used: it retains one event per condition, whereas each
    condition here is emitted by two nodes, its line and the server.
    """

    def __init__(self, server: Server, namespace: int, access: AccessControl) -> None:
        self._server = server
        self._namespace = namespace
        self._access = access
        self._lines: list[_LineSource] = []
        self._refresh_starts: list[EventGenerator] = []
        self._refresh_ends: list[EventGenerator] = []

    async def register_event_type(self) -> None:
        server = self._server
        event_type = await server.create_custom_event_type(
            self._namespace, "ChainAlarmEventType", ua.NodeIds.AlarmConditionType, _EVENT_FIELDS
        )
        self._event_type_id = event_type.nodeid
        # Some clients browse only the children of BaseEventType.
        await server.nodes.base_event_type.add_reference(event_type.nodeid, ua.NodeIds.Organizes)
        await self._add_refresh_generators(ua.NodeIds.Server)
        for method_id, callback in (
            (ua.NodeIds.ConditionType_ConditionRefresh, self._refresh_conditions),
            (ua.NodeIds.ConditionType_ConditionRefresh2, self._refresh_conditions),
            (ua.NodeIds.AcknowledgeableConditionType_Acknowledge, self._acknowledge_condition),
        ):
            server.link_method(server.get_node(method_id), callback)

    async def add_line(self, feed: Feed, inputs: Inputs, node: Node) -> None:
        # A client subscribes to one line, or to the server for all lines.
        generators = [
            await self._server.get_event_generator(self._event_type_id, source_id)
            for source_id in (node.nodeid, ua.NodeIds.Server)
        ]
        await self._server.nodes.server.add_reference(node.nodeid, ua.NodeIds.HasNotifier)
        await self._add_refresh_generators(node.nodeid)
        self._lines.append(_LineSource(feed, inputs, node, generators))

    async def publish_changes(self) -> None:
        for line in self._lines:
            for number, _, content in line.feed.get_events_after(line.last_event_number):
                line.last_event_number = number
                if isinstance(content, Alarm):
                    await self._emit_alarm(line, content)

    async def _add_refresh_generators(self, source_id: ua.NodeId) -> None:
        create = self._server.get_event_generator
        self._refresh_starts.append(await create(ua.NodeIds.RefreshStartEventType, source_id))
        self._refresh_ends.append(await create(ua.NodeIds.RefreshEndEventType, source_id))

    @uamethod  # type: ignore[untyped-decorator]
    async def _refresh_conditions(
        self, _: ua.NodeId, subscription_id: int, item_id: int | None = None
    ) -> None:
        for generator in self._refresh_starts:
            await generator.trigger(subscription_id=subscription_id)
        for line in self._lines:
            for alarm in line.feed.snapshot.alarms:
                await self._emit_alarm(line, alarm, subscription_id)
        for generator in self._refresh_ends:
            await generator.trigger(subscription_id=subscription_id)

    @uamethod  # type: ignore[untyped-decorator]
    async def _acknowledge_condition(
        self, condition_id: ua.NodeId, _: bytes, comment: ua.LocalizedText | None
    ) -> None:
        actor = self._access.require_operator()
        text = ((comment and comment.Text) or "").replace("\0", "")
        if len(text) > MAX_COMMENT_LENGTH:
            raise ua.uaerrors.BadInvalidArgument
        for line in self._lines:
            for alarm in line.feed.snapshot.alarms:
                if self._make_condition_names(line, alarm)[0] != condition_id:
                    continue
                if alarm.acknowledged:
                    raise ua.uaerrors.BadConditionBranchAlreadyAcked
                await asyncio.to_thread(line.inputs.acknowledge_alarm, alarm, actor, text)
                return
        raise ua.uaerrors.BadEventIdUnknown

    def _make_condition_names(self, line: _LineSource, alarm: Alarm) -> NodeNames:
        return make_node_names(self._namespace, line.feed.id, f"alarm {alarm.id}")

    async def _emit_alarm(
        self, line: _LineSource, alarm: Alarm, subscription_id: int | None = None
    ) -> None:
        """Sends the alarm's event to `subscription_id`, or with None to all subscriptions."""
        node_id, browse_name = self._make_condition_names(line, alarm)
        nodes = line.condition_nodes
        if alarm.standing and alarm.id not in nodes:  # Acknowledge can only be called on a node
            nodes[alarm.id] = await line.node.add_object_with_id(node_id, browse_name)
        elif not alarm.standing and alarm.id in nodes:
            await self._server.delete_nodes([nodes.pop(alarm.id)])
        fields = {
            "AlarmId": alarm.id,
            "Kind": alarm.kind,
            "State": alarm.state,
            "Link": -1 if alarm.link is None else alarm.link,
            "SourceName": line.feed.id,
            "SourceNode": line.node.nodeid,
            "Severity": _OPCUA_SEVERITIES[alarm.severity] if alarm.standing else 1,
            "NodeId": node_id,
            "ConditionName": alarm.kind,
            "Retain": alarm.standing,
            "ClientUserId": alarm.acknowledged_by,
            "SuppressedOrShelved": alarm.shelved_until is not None,
        }
        for state, is_set, labels in (
            ("EnabledState", True, ("Disabled", "Enabled")),
            ("ActiveState", alarm.active, ("Inactive", "Active")),
            ("AckedState", alarm.acknowledged, ("Unacknowledged", "Acknowledged")),
        ):
            fields |= {state: ua.LocalizedText(labels[is_set]), f"{state}/Id": is_set}
        event_time = alarm.raised_at if subscription_id else None
        for generator in line.generators:
            vars(generator.event).update(fields)
            await generator.trigger(event_time, alarm.message, subscription_id)
