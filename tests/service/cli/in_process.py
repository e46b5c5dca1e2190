"""Runs `pinpitch` in the test's own process, which saves the interpreter start and the imports.

`detect` and `measure` fork when they get several images. A test process has threads, so such
calls need a subprocess: use `tests.support.images` for them.
"""

import json
import os
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from service.cli import main


def invoke_command(*arguments):
    argv = ["pinpitch", *map(str, arguments)]
    with (
        patch("sys.argv", argv),
        patch.dict(os.environ),
        redirect_stdout(StringIO()) as stdout,
        redirect_stderr(StringIO()) as stderr,
        pytest.raises(SystemExit) as exit_info,
    ):
        main.run()
    return CompletedProcess(argv, exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def invoke_for_text(*arguments):
    """Returns the standard output of a command that must succeed."""
    process = invoke_command(*arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def invoke_for_json(*arguments):
    """Returns the objects that a command prints with `--json`."""
    return [json.loads(line) for line in invoke_for_text(*arguments, "--json").splitlines()]


def invoke_for_error(*arguments):
    """Returns the single error line of a command that must fail."""
    process = invoke_command(*arguments)
    assert process.returncode == 1, process.stderr
    (line,) = process.stderr.splitlines()
    assert line.startswith("pinpitch: ")
    return line
