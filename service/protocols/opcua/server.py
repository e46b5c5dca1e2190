"""The OPC UA server: its security settings, its address space and its thread."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path

from asyncua import Server, ua

from service.config.plant import OpcUa, format_address
from service.protocols.inputs import Inputs
from service.protocols.opcua.access import AccessControl
from service.protocols.opcua.certificate import ensure_certificate, get_application_uri
from service.protocols.opcua.conditions import AlarmConditions
from service.protocols.opcua.variables import InputVariables, SignalVariables, make_node_names
from service.runtime.feed import Feed
from service.storage.tokens import TokenStore

_NAMESPACE_URI = "urn:pinpitch"
_UPDATE_INTERVAL_S = 0.1
_CLOSE_TIMEOUT_S = 5.0
_MAX_CONNECTIONS = 100


class OpcUaService:
    """Runs its own thread and event loop, so that its cryptography never delays a PLC's poll."""

    def __init__(
        self,
        lines: Sequence[tuple[Feed, Inputs]],
        host: str,
        settings: OpcUa,
        tokens: TokenStore,
        data_directory: Path,
    ) -> None:
        self._closing = threading.Event()
        started = Future[None]()

        async def run_server() -> None:
            try:
                access = AccessControl(tokens)
                server = await _create_server(host, settings, access, data_directory)
                publishers = await _add_lines(server, lines, access, writable=not settings.insecure)
                await server.start()
            except Exception as error:
                started.set_exception(error)
                return
            started.set_result(None)
            try:
                while not self._closing.is_set():
                    for publisher in publishers:
                        await publisher.publish_changes()
                    await asyncio.sleep(_UPDATE_INTERVAL_S)
            finally:  # after an exception too, or the server would keep serving stale values
                await server.stop()

        self._thread = threading.Thread(
            target=lambda: asyncio.run(run_server()), name="opcua", daemon=True
        )
        self._thread.start()
        started.result()

    def close(self) -> None:
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)


async def _create_server(
    host: str, settings: OpcUa, access: AccessControl, data_directory: Path
) -> Server:
    server = Server(user_manager=None if settings.insecure else access)
    await server.init()
    server.allow_remote_admin(False)
    server.set_server_name("pinpitch")
    server.iserver.max_connections = _MAX_CONNECTIONS
    server.set_endpoint(f"opc.tcp://{format_address(host, settings.port)}/pinpitch/")
    if settings.insecure:
        server.set_security_policy([ua.SecurityPolicyType.NoSecurity])
        server.set_identity_tokens([ua.AnonymousIdentityToken])
    else:
        certificate_path, key_path = settings.certificate, settings.key
        if certificate_path is None:
            certificate_path, key_path = ensure_certificate(data_directory, host, settings.names)
        await server.load_certificate(certificate_path)
        await server.load_private_key(key_path)
        # Without NoSecurity in the list, asyncua answers only discovery on an unencrypted channel.
        policies = [
            ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt,
            ua.SecurityPolicyType.Aes256Sha256RsaPss_SignAndEncrypt,
        ]
        server.set_security_policy(policies, access)
        server.set_identity_tokens([ua.UserNameIdentityToken])
    await server.set_application_uri(get_application_uri(server.iserver.certificate))
    return server


async def _add_lines(
    server: Server, lines: Sequence[tuple[Feed, Inputs]], access: AccessControl, writable: bool
) -> list[SignalVariables | AlarmConditions]:
    """Adds each line's nodes. Returns the objects whose `publish_changes` keeps them current."""
    namespace = await server.register_namespace(_NAMESPACE_URI)
    input_variables = InputVariables(server, access, writable)
    conditions = AlarmConditions(server, namespace, access)
    await conditions.register_event_type()
    signal_variables = [SignalVariables(feed) for feed, _ in lines]
    for variables, (feed, inputs) in zip(signal_variables, lines, strict=True):
        node = await server.nodes.objects.add_object_with_id(*make_node_names(namespace, feed.id))
        await variables.add_nodes(node, namespace)
        await input_variables.add_nodes(node, namespace, feed.id, inputs)
        await conditions.add_line(feed, inputs, node)
    return [*signal_variables, conditions]
