"""Serves an H.264 file over RTSP on loopback. It needs the system's Python, for GStreamer.

With RTSP_PASSWORDS, a JSON object of passwords by user name, it requires digest authentication.
"""

import json
import os
import sys

import gi

gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtsp, GstRtspServer  # noqa: E402

Gst.init(None)
file, port = sys.argv[1:]
factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(f'filesrc location="{file}" ! qtdemux ! rtph264pay name=pay0 config-interval=-1')
server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
if passwords := json.loads(os.environ.get("RTSP_PASSWORDS", "{}")):
    auth = GstRtspServer.RTSPAuth()
    auth.set_supported_methods(GstRtsp.RTSPAuthMethod.DIGEST)
    token = GstRtspServer.RTSPToken()
    token.set_string("media.factory.role", "viewer")
    for user, password in passwords.items():
        auth.add_digest(user, password, token)
    server.set_auth(auth)
    permissions = GstRtspServer.RTSPPermissions()
    for name in "media.factory.access", "media.factory.construct":
        permissions.add_permission_for_role("viewer", name, True)
    factory.set_permissions(permissions)
server.get_mount_points().add_factory("/chain", factory)
assert server.attach(None)
print("ready", flush=True)
GLib.MainLoop().run()
