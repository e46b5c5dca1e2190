"""Adds each link's descriptor and state to the checkpoint, as zeros until the next lap."""

import io
import json

import numpy as np
import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_DESCRIPTOR_SIZE = 65
_STATE_DTYPE = [("mm", "f4"), ("short", "i1"), ("swing", "i1"), ("direct", "?"), ("owed", "i1")]


def upgrade() -> None:
    connection = op.get_bind()
    for line, checkpoint in connection.execute(sa.text("SELECT line, memory FROM lines")).all():
        arrays = dict(np.load(io.BytesIO(checkpoint)))
        fields = json.loads(arrays.pop("text").item())
        inactive_maps = {f"{links}.": chain_map for links, chain_map in fields["set_aside"].items()}
        for prefix, chain_map in ({"": fields["record"]} | inactive_maps).items():
            link_count = len(arrays[prefix + "ids"])
            arrays[prefix + "looks"] = np.zeros((link_count, _DESCRIPTOR_SIZE), np.int8)
            arrays[prefix + "state"] = np.zeros(link_count, _STATE_DTYPE)
            # Revision 0002 dropped inconsistent laps, so a complete map has the right link count.
            chain_map["confirmed"] = chain_map["mapped"] and len(fields["laps_pct"]) > 2
        fields["first_lap"] = 0
        fields["checked"] = fields["baseline_pct"] != 0
        np.savez(file := io.BytesIO(), text=np.array(json.dumps(fields)), **arrays)
        connection.execute(
            sa.text("UPDATE lines SET memory = :checkpoint WHERE line = :line"),
            {"line": line, "checkpoint": file.getvalue()},
        )
