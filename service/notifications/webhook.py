"""Posts alarm messages to a URL."""

import json

import httpx

from service.config.plant import Webhook
from service.storage.delivery import MessageRejectedError

_TIMEOUT_S = 10.0
# These 4xx codes concern authentication or timing, so they would apply to any message.
_RETRYABLE_STATUS_CODES = (401, 407, 408, 425, 429)


class WebhookSender:
    def __init__(self, settings: Webhook) -> None:
        self._settings = settings
        self._client = httpx.Client(timeout=_TIMEOUT_S, **settings.get_client_options())
        self._client.headers["Content-Type"] = "application/json"

    def send_alarm(self, line_id: str, message: str) -> None:
        settings = self._settings
        severity = json.loads(message)["alarm"]["severity"]
        if not settings.is_subscribed_to(line_id) or severity not in settings.severities:
            return
        try:
            with self._client.stream("POST", settings.url, content=message) as response:
                status = response.status_code
        except httpx.HTTPError as error:
            # httpx's messages can quote the URL or a header, and either may be a secret.
            raise ConnectionError(type(error).__name__) from None
        if response.is_client_error and status not in _RETRYABLE_STATUS_CODES:
            raise MessageRejectedError(f"the receiver answered {status}")
        if not response.is_success:
            raise ConnectionError(f"the receiver answered {status}")
