"""Starts several ranks on loopback with mpirun."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import BINARY, PATIENCE_SECONDS, command, environment

MPIRUN = shutil.which("mpirun")
needs_mpi = pytest.mark.skipif(
    not MPIRUN or not BINARY.with_name("millrace-mpi.so").exists(), reason="Open MPI or its plugin is missing"
)
ON_LOOPBACK = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "127.0.0.1/8",
    "OMPI_MCA_oob_tcp_if_include": "127.0.0.1/8",
}


def launcher(ranks, binding="none"):
    """Each rank is a list of arguments, or a tuple of a program and such a list."""
    words = [MPIRUN, "--oversubscribe", "--bind-to", binding]
    for rank in ranks:
        program, arguments = rank if isinstance(rank, tuple) else (BINARY, rank)
        words += ["-n", "1", program, *command(*arguments)[1:], ":"]
    return words[:-1]


def on_folders(roots, *arguments):
    return [[*arguments, "--model-root", root] for root in roots]


def mpirun(ranks, status=0, env=None, binding="none"):
    process = subprocess.run(
        launcher(ranks, binding),
        input=b"",
        capture_output=True,
        env=environment(**ON_LOOPBACK, **env or {}),
        timeout=PATIENCE_SECONDS,
    )
    assert process.returncode == status, process.stderr.decode(errors="replace")
    return process


def group_refusal(ranks, **options):
    [line] = re.findall("^millrace: .+; .+$", mpirun(ranks, status=1, **options).stderr.decode(), re.MULTILINE)
    return line


def processes_of(job):
    """By rank."""
    found = {}
    for child in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
        with suppress(OSError):
            if rank := re.search(b"OMPI_COMM_WORLD_RANK=([0-9]+)", Path(f"/proc/{child}/environ").read_bytes()):
                found[int(rank[1])] = int(child)
    return found


@contextmanager
def started_group(ranks, log):
    variables = environment(**ON_LOOPBACK)
    with subprocess.Popen(launcher(ranks), stdin=subprocess.DEVNULL, stderr=log, env=variables) as job:
        try:
            yield job
        finally:
            with suppress(OSError):
                for process in processes_of(job).values():
                    os.kill(process, signal.SIGKILL)
            job.terminate()
