"""Open MPI's MPI_Send of 64 MiB, on its own TCP over `job["links"]`, or under `aiotbrdma run`."""

import os
import tempfile

from benchmarks.contenders import wait_for_the_end

from support.native import build
from support.processes import tell
from support.verbs_programs import mpirun, under_run

NEEDS_PROGRAM = "mpicc"


def serve(job):
    tell("mpirun starts both ranks")
    wait_for_the_end()


def run(job, _):
    command, options = [build("mpi_program"), str(2 * job["seconds"])], []
    if links := job.get("links"):
        names = ",".join(job["interfaces"][:links])
        options = f"--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include {names}".split()
        options += ["--mca", "osc", "pt2pt"]
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        del os.environ[name]
    with (
        tempfile.TemporaryDirectory() as directory,
        mpirun(
            job["namespaces"],
            directory,
            *(command if links else under_run(*command)),
            options=options,
        ) as ranks,
    ):
        tell("warm")
        seconds = float(ranks.stdout.read())
        assert not ranks.wait()
    tell({"seconds": seconds})
