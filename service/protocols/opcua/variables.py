"""A line's signals and inputs as OPC UA variables."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from asyncua import Node, Server, ua
from asyncua.common.callback import CallbackType, ServerItemCallback

from service.alarms.lifecycle import list_messages
from service.errors import ConflictError
from service.protocols.inputs import Inputs, send_pulse
from service.protocols.opcua.access import AccessControl
from service.runtime.feed import Feed
from service.runtime.signals import BOOLEANS, SIGNALS, Signals

NodeNames = tuple[ua.NodeId, ua.QualifiedName]
_INPUT_DESCRIPTIONS = {
    "running": "Write 0 each second while the line is stopped, and 1 while it runs.",
    "acknowledge": "A write that changes it from 0 to 1 acknowledges every standing alarm.",
    "index": "A write that changes it from 0 to 1 is an index pulse.",
}
_MESSAGE_DESCRIPTION = "The reason that `ok` is 0, or else the most severe alarm's message."
_VARIANT_FACTORIES = {bool: ua.Variant.boolean, int: ua.Variant.int32, str: ua.Variant.string}


def make_node_names(namespace: int, *path: str) -> NodeNames:
    """Returns the node ID, which is `path` joined by slashes, and its last part as browse name."""
    identifier = "/".join(path)
    browse_name = ua.QualifiedName(identifier.rpartition("/")[2], namespace)
    return ua.NodeId.string(identifier, namespace), browse_name


class SignalVariables:
    """One line's read-only variables, by their path below the line's node."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._nodes: dict[str, Node] = {}
        self._published_values: dict[str, object] = {}

    async def add_nodes(self, line_node: Node, namespace: int) -> None:
        line_id = self._feed.id
        bits_node = await line_node.add_folder_with_id(*make_node_names(namespace, line_id, "bits"))
        for path, value in self._get_values().items():
            field = Signals.model_fields.get(path.removeprefix("bits/"))
            self._nodes[path] = await _add_variable(
                bits_node if path.startswith("bits/") else line_node,
                make_node_names(namespace, line_id, path),
                value,
                field.description if field else _MESSAGE_DESCRIPTION,
            )
            if path in SIGNALS and (unit := SIGNALS[path].unit):
                unit_info = ua.EUInformation(UnitId=-1, DisplayName=ua.LocalizedText(unit))
                await self._nodes[path].add_property_with_id(
                    make_node_names(namespace, line_id, path, "unit")[0],
                    ua.QualifiedName("EngineeringUnits", 0),
                    ua.Variant.extension_object(unit_info),
                )
        await self.publish_changes()

    async def publish_changes(self) -> None:
        now = datetime.now(UTC)
        for path, value in self._get_values().items():
            if self._published_values.get(path) != value:
                is_unknown = path in SIGNALS and value == SIGNALS[path].unknown
                code = ua.StatusCodes.BadSensorFailure if is_unknown else ua.StatusCodes.Good
                data_value = ua.DataValue(_to_variant(value), ua.StatusCode(code), now)
                await self._nodes[path].write_data_value(data_value)
                self._published_values[path] = value

    def _get_values(self) -> dict[str, Any]:
        snapshot = self._feed.snapshot
        signals = {name: int(value) for name, value in snapshot.compute_outputs()}
        alarm_message = next(iter(list_messages(snapshot.alarms)), "")
        message = (
            "TEST MODE" if signals["test_step"] else snapshot.get_not_ok_reason() or alarm_message
        )
        bits = {f"bits/{name}": bool(signals[name]) for name in BOOLEANS}
        return signals | bits | {"message": message}


class InputVariables:
    """Handles every write to the lines' inputs. A subscription would report only the changes."""

    def __init__(self, server: Server, access: AccessControl, writable: bool) -> None:
        self._access = access
        self._writable = writable
        self._inputs: dict[ua.NodeId, tuple[Inputs, Any]] = {}  # with the input's name
        self._levels: dict[ua.NodeId, int] = {}
        server.subscribe_server_callback(CallbackType.PreWrite, self._handle_write)

    async def add_nodes(
        self, line_node: Node, namespace: int, line_id: str, inputs: Inputs
    ) -> None:
        for name, description in _INPUT_DESCRIPTIONS.items():
            names = make_node_names(namespace, line_id, name)
            node = await _add_variable(line_node, names, int(name == "running"), description)
            if self._writable:
                await node.set_writable()
                self._inputs[node.nodeid] = inputs, name

    async def _handle_write(self, event: ServerItemCallback, _: object) -> None:
        """Checks the role, which asyncua cannot do per node. An error rejects the request."""
        writes = [
            write
            for write in event.request_params.NodesToWrite
            if write.NodeId in self._inputs and write.AttributeId == ua.AttributeIds.Value
        ]
        actor = self._access.require_operator() if writes else ""
        levels = [_parse_level(write) for write in writes]
        pulses = []
        for write, level in zip(writes, levels, strict=True):
            write.Value = ua.DataValue(_to_variant(level))
            inputs, name = self._inputs[write.NodeId]
            if name == "running":
                inputs.set_running(bool(level))
            elif level > self._levels.get(write.NodeId, 0):
                pulses.append((inputs, name))
            self._levels[write.NodeId] = level
        for inputs, name in pulses:
            try:
                await asyncio.to_thread(send_pulse, inputs, name, actor)
            except ConflictError:
                raise ua.uaerrors.BadInvalidState from None


def _to_variant(value: bool | int | str) -> ua.Variant:
    return _VARIANT_FACTORIES[type(value)](value)


async def _add_variable(
    parent: Node, names: NodeNames, value: Any, description: str | None
) -> Node:
    variable = await parent.add_variable_with_id(*names, _to_variant(value))
    text = ua.Variant.localized_text(ua.LocalizedText(description))
    await variable.write_attribute(ua.AttributeIds.Description, ua.DataValue(text))
    return variable


def _parse_level(write: ua.WriteValue) -> int:
    """Returns the written 0 or 1. A PLC's tag may be a Boolean or an integer of any width."""
    variant = write.Value.Value
    if write.IndexRange or variant is None or not isinstance(variant.Value, int):
        raise ua.uaerrors.BadTypeMismatch
    # A gateway that has lost its PLC keeps sending the last value, with a bad quality.
    quality = write.Value.StatusCode
    if variant.Value not in (0, 1) or not (quality is None or quality.is_good()):
        raise ua.uaerrors.BadOutOfRange
    return int(variant.Value)
