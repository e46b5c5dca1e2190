"""Expensive fixture files that are created once per run and shared by pytest-xdist workers."""

import os
import shutil

from filelock import FileLock


def create_files_once(tmp_path_factory, name, write_files):
    """Returns a new directory with the files that `write_files(directory)` writes.

    `write_files` runs once per test run for each `name`, in the first worker that asks; the other
    workers wait for it. Each call returns its own directory of hard links, so a caller may add,
    delete or replace files, but must not modify one in place. The files must not contain the
    directory's absolute path.
    """
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent
    originals = run_directory / f"shared-{name}"
    with FileLock(run_directory / f"shared-{name}.lock"):
        if not originals.exists():
            # Renamed when complete, so that a failure leaves no partial result for the next caller.
            incomplete = tmp_path_factory.mktemp(f"incomplete-{name}")
            write_files(incomplete)
            incomplete.rename(originals)
    directory = tmp_path_factory.mktemp(name)
    shutil.copytree(originals, directory, copy_function=os.link, dirs_exist_ok=True)
    return directory
