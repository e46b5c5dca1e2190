"""Checks that the host's network or USB settings are sufficient for a camera's frames."""

import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from camera.genicam.features import Features

USBFS_MEMORY_FILE = Path("/sys/module/usbcore/parameters/usbfs_memory_mb")
_IP_MTU = 14  # Linux socket option that the `socket` module does not define
_GVCP_PORT = 3956
_STANDARD_MTU = 1500


@dataclass(frozen=True)
class TransportCheck:
    passed: bool | None  # None if the result cannot be determined
    message: str


def check_transport(
    transport: str, camera: Features, device: Features, buffer_count: int
) -> TransportCheck | None:
    """Checks the MTU (GigE Vision) or the usbfs memory limit (USB3 Vision).

    `device` is the producer's node map for the camera. Returns None if no check applies.
    """
    if transport == "GEV" and (packet_bytes := camera.get_value("GevSCPSPacketSize")):
        address = device.get_value("GevDeviceIPAddress") or camera.get_value("GevCurrentIPAddress")
        return _check_packet_size(
            packet_bytes, get_route_mtu(IPv4Address(address)) if address else None
        )
    if transport == "U3V" and (frame_bytes := camera.get_value("PayloadSize")):
        return _check_usb_memory(buffer_count * frame_bytes / 2**20)
    return None


def get_route_mtu(address: IPv4Address) -> int | None:
    """Returns the MTU of the route to `address`, or None if it is unknown.

    Connecting a UDP socket only looks up the route: no packet is sent.
    """
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if sys.platform == "linux":
            probe.connect((str(address), _GVCP_PORT))
            return probe.getsockopt(socket.IPPROTO_IP, _IP_MTU)
    return None


def _check_packet_size(packet_bytes: int, mtu: int | None) -> TransportCheck:
    subject = f"packets of {packet_bytes} bytes"
    if packet_bytes <= (mtu or _STANDARD_MTU):
        return TransportCheck(True, f"{subject} fit an MTU of {mtu or _STANDARD_MTU}")
    if mtu is None:
        return TransportCheck(None, f"{subject} need jumbo frames: check the adapter's MTU")
    return TransportCheck(
        False,
        f"{subject} exceed the adapter's MTU of {mtu}: raise that, "
        f"or set GevSCPSPacketSize = {mtu} under [camera.features]",
    )


def _check_usb_memory(required_mb: float) -> TransportCheck | None:
    try:
        limit_mb = int(USBFS_MEMORY_FILE.read_text())
    except OSError:  # only Linux has this limit
        return None
    text = f"usbfs_memory_mb is {limit_mb}, and this camera's buffers take {required_mb:.0f}"
    if limit_mb == 0 or limit_mb > required_mb:  # 0 means unlimited
        return TransportCheck(True, text)
    return TransportCheck(
        False, f"{text}: add usbcore.usbfs_memory_mb=1000 to the kernel's command line"
    )
