"""The OPC UA server's self-signed certificate."""

import socket
import subprocess

from cryptography import x509

from service.protocols.opcua.certificate import ensure_certificate, get_application_uri


def load_certificate(data_directory, host, names):
    certificate_path, _ = ensure_certificate(data_directory, host, names)
    return x509.load_der_x509_certificate(certificate_path.read_bytes())


def get_hosts(certificate):
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return {str(name.value) for name in names}


def test_certificate_names_the_local_addresses_and_is_not_a_ca(tmp_path):
    certificate = load_certificate(tmp_path, "0.0.0.0", ["chain.plant.example"])
    addresses = subprocess.check_output(["hostname", "-I"], text=True).split()
    first_ipv4 = [address for address in addresses if "." in address][:1]
    expected = {"127.0.0.1", "localhost", socket.gethostname(), "chain.plant.example", *first_ipv4}
    assert expected <= get_hosts(certificate)
    get_extension = certificate.extensions.get_extension_for_class
    assert not get_extension(x509.BasicConstraints).value.ca
    assert get_extension(x509.KeyUsage).value.key_cert_sign  # OPC UA requires it if self-signed
    certificate.verify_directly_issued_by(certificate)
    assert (tmp_path / "opcua-key.pem").stat().st_mode & 0o777 == 0o600


def test_certificate_is_replaced_only_for_a_new_configured_name(tmp_path, caplog, monkeypatch):
    original = load_certificate(tmp_path, "127.0.0.1", [])
    original_uri = get_application_uri()
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    assert load_certificate(tmp_path, "127.0.0.2", []) == original
    assert "lacks 127.0.0.2" in caplog.text
    assert get_application_uri(original) == original_uri
    assert "127.0.0.2" in get_hosts(load_certificate(tmp_path, "127.0.0.2", ["127.0.0.2"]))
