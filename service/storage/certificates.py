"""Self-signed certificates in the data directory, for servers that the plant file gives none."""

import fcntl
import ipaddress
import logging
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import ExtendedKeyUsageOID

from models.atomic_file import write_atomically

_SIOCGIFADDR = 0x8915  # the Linux ioctl that returns an interface's IPv4 address
# A certificate covers at least this period, since the clock may be wrong at the first start.
_VALID_FROM = datetime(2019, 1, 1, tzinfo=UTC)
_MIN_VALID_UNTIL = datetime(2047, 1, 1, tzinfo=UTC)
_VALIDITY = timedelta(days=20 * 365)
_KEY_BITS = 2048
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CertificateFiles:
    """The names of one server's certificate and key in the data directory."""

    table_name: str  # of the plant file's table that has the key `names`
    certificate_name: str
    key_name: str

    @property
    def is_der(self) -> bool:
        return self.certificate_name.endswith(".der")


HTTP_FILES = CertificateFiles("http", "http-certificate.pem", "http-key.pem")
OPCUA_FILES = CertificateFiles("opcua", "opcua-certificate.der", "opcua-key.pem")


def ensure_self_signed(
    files: CertificateFiles,
    data_directory: Path,
    host: str,
    names: Sequence[str],
    uris: Sequence[str] = (),
) -> tuple[Path, Path]:
    """Returns the paths of the certificate and its key, and creates both if necessary.

    A new certificate lists `host`, `names`, `uris` and this computer's name. Every client must be
    configured to trust it, so an existing one is replaced only if it lacks an entry of `names`.
    """
    certificate_path = data_directory / files.certificate_name
    key_path = data_directory / files.key_name
    is_wildcard = host in ("", "0.0.0.0", "::")
    bound_names = _to_general_names(_list_ipv4_addresses() if is_wildcard else [host])
    if key_path.exists() and (certificate := _load_certificate(certificate_path, files.is_der)):
        certified_names = get_alternative_names(certificate)
        if _to_general_names(names) <= certified_names:
            if missing := sorted(str(name.value) for name in bound_names - certified_names):
                _log.warning(
                    "%s: the certificate lacks %s, so clients that connect to that address may "
                    "refuse it: add it to %s.names in the plant file",
                    *(files.table_name, ", ".join(missing), files.table_name),
                )
            return certificate_path, key_path
    hosts = bound_names | _to_general_names(
        [socket.gethostname(), "localhost", "127.0.0.1", *names]
    )
    private_key = rsa.generate_private_key(public_exponent=65537, key_size=_KEY_BITS)
    certificate = _create_certificate(
        private_key, [*map(x509.UniformResourceIdentifier, uris), *sorted(hosts, key=str)]
    )
    certificate_path.unlink(missing_ok=True)  # a crash must not leave it with the new key
    with write_atomically(key_path, 0o600) as temporary_path:
        temporary_path.write_bytes(
            private_key.private_bytes(
                serialization.Encoding.PEM,
                serialization.PrivateFormat.PKCS8,
                serialization.NoEncryption(),
            )
        )
    with write_atomically(certificate_path) as temporary_path:
        encoding = serialization.Encoding.DER if files.is_der else serialization.Encoding.PEM
        temporary_path.write_bytes(certificate.public_bytes(encoding))
    _log.info("%s: created the certificate %s", files.table_name, certificate_path)
    return certificate_path, key_path


def get_alternative_names(certificate: x509.Certificate) -> set[x509.GeneralName]:
    extensions = certificate.extensions
    with suppress(x509.ExtensionNotFound):
        return set(extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
    return set()


def compute_fingerprint(pem_path: Path) -> str:
    """Returns the certificate's SHA-256 fingerprint in hexadecimal, as browsers display it."""
    certificate = x509.load_pem_x509_certificate(pem_path.read_bytes())
    return certificate.fingerprint(SHA256()).hex(":").upper()


def _load_certificate(path: Path, is_der: bool) -> x509.Certificate | None:
    """Returns None if the file is missing or corrupt."""
    parse = x509.load_der_x509_certificate if is_der else x509.load_pem_x509_certificate
    with suppress(FileNotFoundError, ValueError):
        return parse(path.read_bytes())
    return None


def _list_ipv4_addresses() -> Iterator[str]:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, interface in socket.if_nameindex():
            with suppress(OSError):  # the interface has no address
                ifreq = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
                yield socket.inet_ntoa(ifreq[20:24])


def _to_general_names(hosts: Iterable[str]) -> set[x509.GeneralName]:
    names = set[x509.GeneralName]()
    for host in hosts:
        try:
            names.add(x509.IPAddress(ipaddress.ip_address(host)))
        except ValueError:
            names.add(x509.DNSName(host))
    return names


def _create_certificate(
    private_key: rsa.RSAPrivateKey, names: list[x509.GeneralName]
) -> x509.Certificate:
    """Returns a certificate with the extensions of OPC UA Part 6, 6.2.2, which also suit TLS."""
    public_key = private_key.public_key()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "pinpitch")])
    serial_number = x509.random_serial_number()
    key_identifier = x509.SubjectKeyIdentifier.from_public_key(public_key)
    key_usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=True,
        key_encipherment=True,
        data_encipherment=True,
        key_agreement=False,
        key_cert_sign=True,  # OPC UA requires it of a self-signed certificate
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    valid_until = max(datetime.now(UTC) + _VALIDITY, _MIN_VALID_UNTIL)
    builder = x509.CertificateBuilder(
        subject, subject, public_key, serial_number, _VALID_FROM, valid_until
    )
    for extension in (
        key_identifier,
        x509.AuthorityKeyIdentifier(
            key_identifier.digest, [x509.DirectoryName(subject)], serial_number
        ),
        x509.SubjectAlternativeName(names),
        x509.BasicConstraints(ca=False, path_length=None),
        key_usage,
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
    ):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(private_key, SHA256())
