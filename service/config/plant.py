"""The plant file: the service's network settings. Secrets are read from separate files."""

import ipaddress
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from service.config.documents import File, Table, Url, parse_toml, read_document, read_text
from service.errors import SetupError

Network = ipaddress.IPv4Network | ipaddress.IPv6Network
Networks = list[Annotated[Network, BeforeValidator(lambda text: ipaddress.ip_network(str(text)))]]
Port = Annotated[int, Field(ge=1, le=65535)]
MAX_UNIT = 247  # the highest unit ID that Modbus allows
Unit = Annotated[int, Field(ge=1, le=MAX_UNIT)]


def is_listed(host: str, networks: Networks) -> bool:
    address = ipaddress.ip_address(host)
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in networks)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_file_exists(file: Path) -> Path:
    if not file.is_file():
        raise ValueError(f"{file} does not exist")
    return file


ExistingFile = Annotated[File, AfterValidator(_check_file_exists)]


def _check_host(host: str) -> str:
    if set(host) & set("/@"):  # a URL, whose password would be logged
        raise ValueError(
            "must be a host name or address; a login goes in username and password_file"
        )
    return host


def read_secret(file: Path) -> str:
    return read_text(file).strip()


class _CertificateTable(Table):
    certificate: ExistingFile | None = None
    key: ExistingFile | None = None

    @model_validator(mode="after")
    def _check_key_pair(self) -> Self:
        if (self.certificate is None) != (self.key is None):
            raise ValueError("certificate and key go together")
        return self


class Http(_CertificateTable):
    names: list[str] = Field(default=[])
    url: Url | None = None  # the dashboard's public URL, for the links in notifications
    insecure_addresses: Networks = Field(default=[])  # may use plain HTTP, but still need a token


class Plc(Table):
    addresses: Networks = Field(default=[])


class Modbus(Table):
    port: Port = 502
    write_addresses: Networks = Field(default=[])
    units: dict[str, Unit] = Field(default={})

    @model_validator(mode="after")
    def _check_units_unique(self) -> Self:
        if len(set(self.units.values())) < len(self.units):
            raise ValueError("two lines in units have the same unit")
        return self


class OpcUa(_CertificateTable):
    port: Port = 4840
    insecure: bool = False
    names: list[Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$")]] = Field(default=[])


class Mqtt(_CertificateTable):
    host: Annotated[str, AfterValidator(_check_host)]
    port: Port | None = None
    tls: bool = True
    ca_file: ExistingFile | None = None
    username: str | None = None
    password_file: ExistingFile | None = None
    prefix: Annotated[str, Field(pattern=r"^[^#+$\x00][^#+\x00]*$")] = "pinpitch"
    inputs: bool = False  # opt-in, because only the broker controls who may publish


Tag = Annotated[str, Field(pattern=r"^[A-Za-z_][\w:.\[\]]{0,200}$")]


class Controller(Table):
    host: str
    port: Port = 44818
    slot: Annotated[int, Field(ge=0, le=255)] = 0
    micro800: bool = False
    signals_tag: Tag
    inputs_tag: Tag | None = None


class Remote(Table):
    url: Url
    token_file: ExistingFile | None = None
    ca_file: ExistingFile | None = None

    def get_client_options(self) -> dict[str, Any]:
        """Returns keyword arguments for an httpx client that ignores proxy variables and .netrc."""
        token = read_secret(self.token_file) if self.token_file else None
        headers = {} if token is None else {"Authorization": f"Bearer {token}"}
        ssl_context = ssl.create_default_context(cafile=self.ca_file)
        return {"headers": headers, "verify": ssl_context, "trust_env": False}


class Audience(Table):
    """Selects the alarms that a destination is notified of. `lines` None selects all lines."""

    lines: list[str] | None = None
    severities: list[Literal["warning", "alarm", "fault"]] = Field(
        default=["warning", "alarm", "fault"]
    )
    fault_after_s: Annotated[float, Field(ge=0)] = 300.0

    def is_subscribed_to(self, line_id: str) -> bool:
        return self.lines is None or line_id in self.lines


class Webhook(Remote, Audience):
    send: Literal["changes", "new"] = "changes"

    @model_validator(mode="after")
    def _check_fault_delay(self) -> Self:
        if self.send == "changes" and "fault_after_s" in self.model_fields_set:
            raise ValueError('fault_after_s needs send = "new"')
        return self


class Recipient(Audience):
    url_file: ExistingFile
    ca_file: ExistingFile | None = None
    remind_min: Annotated[float, Field(ge=0)] = 240.0
    weekly: bool = False


class Plant(Table):
    http: Http = Http()
    plc: Plc = Plc()
    modbus: Modbus | None = None
    opcua: OpcUa | None = None
    ethernet_ip: dict[str, Controller] = Field(default={})  # by line ID
    mqtt: Mqtt | None = None
    webhook: Webhook | None = None
    notify: dict[Annotated[str, Field(max_length=16)], Recipient] = Field(default={})
    stations: Annotated[dict[str, Remote], Field(max_length=200)] = Field(default={})

    @model_validator(mode="after")
    def _check_tags_unique(self) -> Self:
        tags = [
            (controller.host, controller.port, controller.slot, controller.signals_tag.lower())
            for controller in self.ethernet_ip.values()
        ]
        if len(set(tags)) < len(tags):
            raise ValueError("two lines in ethernet_ip write the same tag")
        return self


def load_plant(
    path: Path | None, modbus_port: int | None, plc_addresses: Sequence[str] = ()
) -> Plant:
    """Returns the defaults if `path` is None.

    `modbus_port` enables Modbus on that port, and `plc_addresses` are added to the file's.
    """
    plant = read_document(path, Plant, parse_toml) if path else Plant()
    try:
        networks = [*plant.plc.addresses, *map(ipaddress.ip_network, plc_addresses)]
    except ValueError as error:
        raise SetupError(f"--plc-address: {error}") from None
    overrides: dict[str, Table] = {"plc": Plc(addresses=networks)}
    if modbus_port is not None:
        overrides["modbus"] = (plant.modbus or Modbus()).model_copy(update={"port": modbus_port})
    return plant.model_copy(update=overrides)
