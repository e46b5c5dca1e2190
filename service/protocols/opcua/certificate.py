"""The OPC UA server's self-signed certificate, used when the plant file names none."""

import socket
from pathlib import Path

from cryptography import x509

from service.storage.certificates import OPCUA_FILES, ensure_self_signed, get_alternative_names


def get_application_uri(certificate: x509.Certificate | None = None) -> str:
    """Returns the URI in `certificate`, or else one derived from the host name.

    Clients compare the server's URI with the certificate's, so it must survive a host rename.
    """
    names = get_alternative_names(certificate) if certificate else set()
    uris = (name.value for name in names if isinstance(name, x509.UniformResourceIdentifier))
    return min(uris, default=f"urn:{socket.gethostname()}:pinpitch")


def ensure_certificate(data_directory: Path, host: str, names: list[str]) -> tuple[Path, Path]:
    """Returns the paths of the certificate and its key, and creates both if necessary."""
    return ensure_self_signed(OPCUA_FILES, data_directory, host, names, [get_application_uri()])
