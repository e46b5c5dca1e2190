"""An SMTP server on loopback."""

import email
import email.policy
import ssl
from collections import Counter
from contextlib import contextmanager

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from tests.support.serving import find_free_port

MAIL_PASSWORD = "s3cret#a/b?c@d"


class MailServer:
    """aiosmtpd's handler."""

    def __init__(self):
        self.port = find_free_port()
        self.mails = []
        self.attempt_counts = Counter()  # by mailbox
        self.refused_mailboxes = set()
        self.is_content_refused = lambda mail: False

    def list_subjects(self, mailbox):
        return [mail["Subject"] for mail in self.mails if mail["Delivered-To"] == mailbox]

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.attempt_counts[address] += 1
        if address in self.refused_mailboxes:
            return "550 no such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        if self.is_content_refused(mail):
            return "554 refused by policy"
        mail["Delivered-To"] = ", ".join(envelope.rcpt_tos)
        self.mails.append(mail)
        return "250 OK"


@contextmanager
def run_mail_server(directory, tls_mode=None):
    """Yields a `MailServer`, and writes its Apprise URL to `mail-url` in `directory`.

    With `tls_mode` "starttls" or "ssl" it uses cert.pem in `directory`, and requires a login.
    """
    server = MailServer()
    options = {}
    url = f"mailto://127.0.0.1:{server.port}?"
    if tls_mode:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(directory / "cert.pem", directory / "key.pem")
        options = {
            "ssl_context" if tls_mode == "ssl" else "tls_context": context,
            "auth_require_tls": tls_mode == "starttls",  # it does not notice implicit TLS
            "auth_required": True,
            "authenticator": _authenticate_user,
        }
        url = f"mailtos://chain:{MAIL_PASSWORD}@localhost:{server.port}?mode={tls_mode}&"
    (directory / "mail-url").write_text(
        f"{url}from=chain@plant.example&to=fitter@plant.example\r\n"
    )
    controller = Controller(
        server, "127.0.0.1", server.port, server_hostname="localhost", ready_timeout=60, **options
    )
    controller.start()
    try:
        yield server
    finally:
        controller.stop()


def _authenticate_user(server, session, envelope, mechanism, login):
    return AuthResult(success=tuple(login) == (b"chain", MAIL_PASSWORD.encode()), handled=False)


def get_text(mail):
    return mail.get_body(("plain",)).get_content()
