"""Validates device names. This module has no heavy imports, because the command line imports it."""

import re


def validate_device_name(name: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError('must be "auto", "cpu", "cuda", or "cuda:N" for the GPU numbered N')
    return name
