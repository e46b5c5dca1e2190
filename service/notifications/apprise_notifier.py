"""Turns an Apprise URL into one sender for each of its mailboxes or chat targets."""

import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import apprise
from apprise.attachment.memory import AttachMemory
from apprise.plugins import url_to_dict
from apprise.plugins.email import NotifyEmail

from camera.urls import split_url
from service.config.plant import Recipient, read_secret
from service.notifications.formatting import format_message
from service.notifications.mail import MailClient
from service.storage.delivery import Sender

MAX_BACKOFF_S = 60.0
# Takes a line ID and an alarm ID, and returns the alarm's JPEG image if it has one.
EvidenceLoader = Callable[[str, int], bytes | None]
_Transport = Callable[[str, str, AttachMemory | None], None]  # title, body, attachment
_ASSET = apprise.AppriseAsset(
    app_id="pinpitch", app_desc="pinpitch", image_url_mask="", image_url_logo="", image_path_mask=""
)
_log = logging.getLogger(__name__)


def create_senders(settings: Recipient, load_evidence: EvidenceLoader) -> dict[str, Sender]:
    """Returns the senders by recipient's name. Raises ValueError if the URL is invalid."""
    logger = logging.getLogger("apprise")
    logger.disabled = True  # it quotes the parts of a URL that it cannot parse
    try:
        transports = _create_transports(settings)
    finally:
        logger.disabled = False
    return {
        name: partial(_send_notification, transport, load_evidence)
        for name, transport in transports.items()
    }


def _create_transports(settings: Recipient) -> dict[str, _Transport]:
    url = read_secret(settings.url_file)
    if (parts := split_url(url, allows_at_sign=True)).login and set(parts.login) & set("#/?"):
        url = parts.encode_login()
    services = apprise.Apprise(asset=_ASSET)
    if not services.add(url) or len(services) != 1:
        raise ValueError(f"{settings.url_file} must hold one Apprise URL, such as mailtos://…")
    service = services[0]
    if type(service) is NotifyEmail:
        client = MailClient(service, settings.ca_file)
        if service.invalid_targets:
            _log.error("%s has a recipient that is not a mail address", settings.url_file)
        return {address: partial(client.send_mail, address) for address in client.addresses}
    if settings.ca_file:
        raise ValueError("ca_file applies only to mail")
    arguments = url_to_dict(url)  # type: ignore[no-untyped-call]
    targets = arguments.get("targets") or []
    if not 1 < len(service) == len(targets):
        return {"": partial(_send_chat_message, service)}
    # A target can be a secret, so it is named by its position in the URL.
    return {
        f"target {number}": partial(
            _send_chat_message,
            apprise.Apprise.instantiate(arguments | {"targets": [target]}, _ASSET),
        )
        for number, target in enumerate(targets, 1)
    }


def _send_notification(
    transport: _Transport, load_evidence: EvidenceLoader, line_id: str, message_json: str
) -> None:
    message = json.loads(message_json)
    attachment = None
    if (alarm := message.get("alarm")) and (jpeg := load_evidence(line_id, alarm["id"])):
        attachment = AttachMemory(jpeg, f"alarm-{alarm['id']}.jpg", "image/jpeg")
    transport(*format_message(message), attachment)


def _send_chat_message(service: Any, title: str, body: str, image: AttachMemory | None) -> None:
    if not apprise.Apprise(service, asset=_ASSET).notify(
        body,
        title,
        body_format=apprise.NotifyFormat.TEXT,
        attach=image if service.attachment_support else None,
    ):
        raise ConnectionError("the chat service did not accept the message")
