# PEP 561 has no marker for a single module, so the types of `pinpitch` ship as a stub package.
from service.library import *  # noqa: F403
