"""Submits mail by SMTP, to one mailbox at a time.

Apprise parses the URL and composes the mail. Its own submission returns only False, whether a
certificate, the login, a mailbox or the content was refused, and each needs another response.
"""

import smtplib
import ssl
from contextlib import closing, suppress
from pathlib import Path

from apprise import AppriseAttachment, NotifyFormat
from apprise.attachment.memory import AttachMemory
from apprise.plugins.email import NotifyEmail

from service.storage.delivery import MessageRejectedError

_TIMEOUT_S = 30.0
_MIN_PERMANENT_ERROR_CODE = 500


class MailClient:
    """Thread-safe."""

    def __init__(self, account: NotifyEmail, ca_file: Path | None) -> None:
        self._account = account
        self._ssl_context = ssl.create_default_context(cafile=ca_file)
        if not account.verify_certificate:
            self._ssl_context.check_hostname = False
            self._ssl_context.verify_mode = ssl.CERT_NONE
        self._names = {address: account.names[address] for address in account.cc | account.bcc}
        self._names |= {address: name for name, address in account.targets}
        self.addresses = list(self._names)

    def send_mail(self, address: str, title: str, body: str, image: AttachMemory | None) -> None:
        """Raises MessageRejectedError if the content is refused, and else ConnectionError.

        No error message quotes the URL, since any part of a mistyped URL can be its password.
        """
        try:
            self._submit_mail(address, self._compose_mail(address, title, body, image))
        except smtplib.SMTPRecipientsRefused as error:
            code, _ = error.recipients[address]
            raise ConnectionError(f"the mail server refuses the mailbox with code {code}") from None
        except smtplib.SMTPAuthenticationError as error:
            message = f"the mail server refuses the login with code {error.smtp_code}"
            raise ConnectionError(message) from None
        except smtplib.SMTPResponseException as error:
            message = f"the mail server answered {error.smtp_code}"
            # An oversized mail is refused at MAIL FROM already, with code 552.
            is_content_refused = isinstance(error, smtplib.SMTPDataError) or error.smtp_code == 552
            if not is_content_refused or error.smtp_code < _MIN_PERMANENT_ERROR_CODE:
                raise ConnectionError(message) from None
            if image is None:
                raise MessageRejectedError(message) from None
            self.send_mail(address, title, body, None)
        except ssl.SSLCertVerificationError:
            raise ConnectionError(
                "the mail server's certificate is not trusted, is expired or is for another host: "
                "check the URL and ca_file"
            ) from None
        except smtplib.SMTPNotSupportedError as error:  # STARTTLS or AUTH
            raise ConnectionError(str(error)) from None
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise ConnectionError(f"no SMTP session with the mail server: {cause}") from None

    def _compose_mail(self, address: str, title: str, body: str, image: AttachMemory | None) -> str:
        account = self._account
        (mail,) = NotifyEmail.prepare_emails(
            subject=title,
            body=body,
            notify_format=NotifyFormat.TEXT,
            from_addr=account.from_addr,
            to=[(self._names[address], address)],
            reply_to=account.reply_to,
            smtp_host=account.smtp_host,
            attach=None if image is None else AppriseAttachment(image),
            headers=account.headers,
            names=account.names,
            pgp=account.pgp,
            pgp_mode=account.pgp_mode,
        )
        return str(mail.body)

    def _submit_mail(self, address: str, mail: str) -> None:
        account = self._account
        server = account.smtp_host, account.port or 0
        with closing(
            smtplib.SMTP_SSL(*server, timeout=_TIMEOUT_S, context=self._ssl_context)
            if account.secure_mode == "ssl"
            else smtplib.SMTP(*server, timeout=_TIMEOUT_S)
        ) as session:
            if account.secure_mode == "starttls":
                session.starttls(context=self._ssl_context)
            if account.user and account.password:
                session.login(account.user, account.password)
            session.sendmail(str(account.from_addr[1]), [address], mail)
            with suppress(OSError):  # the mail is accepted, so it must not be sent again
                session.quit()
