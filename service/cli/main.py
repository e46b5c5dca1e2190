"""Registers the commands, and reports every expected error as one line on standard error."""

import os
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from models.errors import TORCH_INSTALL_HINT
from service.cli import (
    backup,
    calibrate,
    evaluate,
    frames,
    handheld,
    plan,
    record,
    serve,
    setup,
    simulate,
    surface_commands,
    survey,
    train,
)
from service.cli.options import print_error
from service.errors import USER_FACING_ERRORS

_INSTALL_INSTRUCTIONS = {
    **dict.fromkeys(("onnx", "onnxscript", "torch", "torchvision"), TORCH_INSTALL_HINT),
    **dict.fromkeys(("drjit", "mitsuba"), "Install pinpitch's extra `tracing`, and LLVM 19"),
}
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": serve.run_demo,
    "plan": plan.plan_optics,
    "init": setup.init_line,
    "doctor": setup.run_doctor,
    "serve": serve.serve_lines,
    "record": record.record,
    "replay": record.replay,
    "detect": frames.detect_pins,
    "measure": frames.measure_frames,
    "survey": survey.survey_chain,
    "card": handheld.write_card,
    "surface": surface_commands.find_defects,
    "simulate": simulate.simulate_frames,
    "train": train.train_weights,
    "train-plates": train.train_plate_weights,
    "train-surface": surface_commands.train_surface_weights,
    "evaluate": evaluate.evaluate_weights,
    "backup": backup.write_backup_file,
    "restore": backup.restore_backup_file,
    "pool": serve.start_pool,
    "alive": serve.check_health,
}

app = Typer(
    help="Measures the wear of conveyor chains from camera images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(calibrate.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"pinpitch {version('pinpitch')}")
        raise Exit


@app.callback()
def _declare_global_options(
    _: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None: ...


def run() -> None:
    """Runs the command in `sys.argv`. This is the console script's entry point."""
    # The matrices are tiny, so BLAS threads would only take cores from the networks.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app()
        return
    except USER_FACING_ERRORS as error:
        message = str(error)
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _INSTALL_INSTRUCTIONS:
            raise
        message = f"this needs {package}. {_INSTALL_INSTRUCTIONS[package]}"
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    print_error(f"pinpitch: {message}")
    sys.exit(1)
