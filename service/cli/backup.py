"""`pinpitch backup` and `pinpitch restore`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from service.cli.options import DEFAULT_DATA_DIRECTORY, print_error

DataOption = Annotated[Path, Option("--data", help="The service's data directory.")]


def write_backup_file(
    file: Annotated[Path, Argument(help="The backup file to write.")],
    directory: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Copy the station to one file: its data, keys, and line and plant files. Safe while it runs."""
    from service.storage.backup import create_backup

    for omission in create_backup(directory, file):
        print_error(f"warning: the backup lacks {omission}")
    print(f"wrote {file}")


def restore_backup_file(
    file: Annotated[Path, Argument(help="The backup file to read.")],
    directory: DataOption = DEFAULT_DATA_DIRECTORY,
) -> None:
    """Replace the station's data by a backup's. The service must be stopped."""
    from service.storage.backup import restore_backup

    result = restore_backup(file, directory)
    path = directory.absolute()
    if result.archive_path:
        print(f"restored; what was there before is in {result.archive_path}")
    else:
        print(f"restored where there was no data before: serve it with --data {path}")
    if files := result.extracted_files:
        options = [option for line in files.lines for option in ("--config", line)]
        options += ["--plant", files.plant] if files.plant else []
        command = shlex.join(map(str, ["pinpitch", "serve", *options, "--data", path]))
        print(
            f"The backup's line and plant files differ from those here. To use them:\n  {command}"
        )
    if result.suspended_tokens:
        print(
            "These tokens may have been revoked since the backup, so they are off: "
            f"{', '.join(result.suspended_tokens)}.\nStart the service, sign in with PINPITCH_TOKEN or "
            f"{path / 'admin-token'}, and confirm each under Settings, Access."
        )
