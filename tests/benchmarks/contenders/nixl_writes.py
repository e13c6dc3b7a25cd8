"""NIXL's one-sided writes on its UCX backend, polled."""

import os

from benchmarks.contenders import Stopwatch, payload, room, verify, wait_for_the_end

from support.processes import tell

NEEDS_MODULE = "nixl_cu12"


def agent_with(name, array, *, progress_thread):
    from nixl_cu12._api import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(progress_thread, backends=["UCX"]))
    agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")
    return agent


def serve(job):
    agent = agent_with("target", target := room(job), progress_thread=True)
    tell([agent.get_agent_metadata().hex(), target.ctypes.data])
    wait_for_the_end()
    verify(target, job)
    os._exit(0)  # its teardown may crash


def run(job, address):
    agent = agent_with("source", source := payload(job), progress_thread=False)
    peer, watch = agent.add_remote_agent(bytes.fromhex(address[0])), Stopwatch(job)
    ends = [
        agent.get_xfer_descs([(start, source.nbytes, 0)], "DRAM")
        for start in (source.ctypes.data, address[1])
    ]
    write = agent.initialize_xfer("WRITE", *ends, peer)
    for _ in watch:
        state = agent.transfer(write)
        while state == "PROC":
            state = agent.check_xfer_state(write)
        assert state == "DONE"
    watch.report()
    os._exit(0)
