"""examples/generate_tp.py on two ranks, with `job["backend"]`. A test checks its text."""

from support.processes import ROOT, run_python, tell

NEEDS_MODULE = "accelerate"
_EXAMPLE = ROOT / "examples" / "generate_tp.py", "--tokens", "64"


def _generate(job, rank):
    env = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": "2", "HF_HUB_OFFLINE": "1"}
    env |= {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": str(job["port"])}
    env |= {"GLOO_SOCKET_IFNAME": ",".join(job["interfaces"])}
    result = run_python(*_EXAMPLE, "--backend", job["backend"], env=env)
    assert not result.returncode, result.stderr
    return result.stdout


def serve(job):
    tell(None)
    _generate(job, 1)


def run(job, _):
    tell("warm")
    tell({"seconds": 1 / float(_generate(job, 0).split()[-4])})
