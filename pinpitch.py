"""pinpitch from Python: measure chains in photos and videos, and call a running service.

The functions run the same code as the commands `detect`, `measure` and `survey`. Each result is a
pydantic model whose fields are the keys of the command's `--json` output.
"""

from service.library import *  # noqa: F403
from service.library import __all__ as __all__
