"""Hosts that each run `aiotbrdma relay`, and programs on them."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

import aiotbrdma as rdma

from support import MIB, network, pattern
from support.native import need
from support.processes import spawn, start, tell
from support.streams import stand_in
from support.topology import Host
from support.verbs_programs import as_a_host


class Hosts:
    """Host I is named boxI."""

    def __init__(self, net, stack):
        self.net, self.links, self._stack = net, net.links, stack
        self.relays, self.environments = {}, [{} for _ in net.hosts]
        self.addresses, self._trees = {}, []

    def where(self, at):
        return {"namespace": self.net.hosts[at], "env": self.environments[at]}

    def spawn(self, at, function, *arguments, **options):
        options |= {"stdin": subprocess.PIPE}
        return self._stack.enter_context(spawn(function, *arguments, **self.where(at), **options))

    def enter(self, manager):
        return self._stack.enter_context(manager)

    def start(self, at, *command, **options):
        return self._stack.enter_context(start(*command, **self.where(at), **options))

    def command(self, at, *arguments, **options):
        return self.start(at, sys.executable, "-P", "-m", "aiotbrdma", *arguments, **options)

    async def start_relays(self, *hosts, options=(), **more):
        hosts = hosts or range(len(self.net.hosts))
        for at in hosts:
            self.relays[at] = self.command(at, "relay", "--name", f"box{at}", *options, **more)
        for at in hosts:
            line = await asyncio.to_thread(self.relays[at].stdout.readline)
            assert line.startswith(f"relay box{at} is ready"), line
            self.addresses[at] = "".join(re.findall(r" at (\S+);", line))

    async def output(self, at, *command):
        process = self.start(at, *command, stderr=subprocess.STDOUT)
        return (await asyncio.to_thread(process.communicate))[0]

    async def listed(self, at):
        """What `aiotbrdma hosts` says."""
        return json.loads(await asyncio.to_thread(self.command(at, "hosts", "--json").stdout.read))

    async def until_routed(self, seconds=30):
        async with asyncio.timeout(seconds):
            for at in self.relays:
                while True:
                    known = await self.listed(at)
                    if sum(host["is_reached"] for host in known) == len(self.relays):
                        break

    async def stop_relays(self):
        for relay in self.relays.values():
            relay.terminate()
        return [await relay.exit_status() for relay in self.relays.values()]

    async def until_drawn(self, at, *texts, seconds=30):
        """Until `aiotbrdma doctor` says all this. Returns its findings."""
        end = time.monotonic() + seconds
        while True:
            output = await asyncio.to_thread(self.command(at, "doctor", "--json").stdout.read)
            findings = json.loads(output)["findings"]
            drawn = "\n".join(f["text"] for f in findings if f["topic"] in ("relay", "map", "link"))
            if all(text in drawn for text in texts):
                return findings
            assert time.monotonic() < end, drawn

    def close_firewall(self, at):
        """To all but what the manual names."""
        rules = (
            "type filter hook input priority 0; policy drop; iif lo accept; "
            "ct state established,related accept; meta l4proto ipv6-icmp accept; "
            "udp dport 7471 accept; tcp dport 7470-7599 accept;"
        )
        table = f"table inet wall {{ chain input {{ {rules} }}; }}"
        subprocess.run(["ip", "netns", "exec", self.net.hosts[at], "nft", table], check=True)

    def remote_shell(self, directory):
        """In the place of ssh. Host I has the home directory/boxI."""
        cases = ""
        for at, namespace in enumerate(self.net.hosts):
            (home := directory / f"box{at}").mkdir(exist_ok=True)
            bare = f"env -i -C {home} HOME={home} PATH=/usr/bin:/bin"
            cases += f"box{at}) exec ip netns exec {namespace} {bare} $2;; "
        (shell := directory / "rsh").write_text(f"#!/bin/sh\ncase $1 in {cases} esac\n")
        shell.chmod(0o755)
        return shell

    def kill_relay(self, at):
        self.relays[at].kill()
        self.relays[at].wait()

    def add_streams(self, directory, streams, between=(0, 1)):
        """One more cable between two hosts, with these streams on it."""
        for at in range(len(self._trees), len(self.net.hosts)):
            self._trees.append(tree := Host(directory / f"box{at}"))
            self.environments[at] |= tree.environment
            (tree.sysfs / "class").symlink_to("/sys/class")
            tree.cables = 0
        for end, at in enumerate(between):
            tree, far = self._trees[at], between[not end]
            tree.add_controller(tree.cables, f"id-{at}-{far}")
            tree.add_cable(cable := f"{tree.cables}-1", f"id-{far}-{at}", services=["stream"])
            for number, stream in enumerate(streams):
                index = 4 * tree.cables + number
                tree.add_stream(f"{cable}.0", f"s{number}", index, 9 + number, stream.paths[end])
            tree.cables += 1


@contextlib.contextmanager
def hosts_in_line(count, megabits=500, *, ring=False, bare=False, prefix="rail"):
    """Cables that are `bare` have only link-local addresses."""
    if reason := network.why_unavailable():
        pytest.skip(reason)
    with network.Network(count) as net, contextlib.ExitStack() as stack:
        net.cable_in_line(megabits, ring=ring, prefix=prefix)
        for link in net.links if bare else ():
            link.strip()
        hosts = Hosts(net, stack)
        for environment in hosts.environments:
            environment["XDG_CONFIG_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        yield hosts


@contextlib.contextmanager
def hosts_on_streams(directory, count=2, **settings):
    """Two hosts with some streams, and slow Ethernet."""
    with stand_in(count, **settings) as streams, hosts_in_line(2, 5) as hosts:
        hosts.add_streams(directory, streams)
        hosts.streams = streams
        yield hosts


def without_secrets(hosts):
    for environment in hosts.environments:
        environment["AIOTBRDMA_SECRET"] = ""


def start_sshd(hosts, directory):
    """On all but the first host, each with its own secret. Returns the command to reach them."""
    need("sshd")
    subprocess.run(["ssh-keygen", "-q", "-N", "", "-f", key := directory / "key"], check=True)
    settings = f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"
    (directory / "ssh").write_text(
        f"IdentityFile {key}\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"
    )
    serve = f"mount -t tmpfs none /run; mkdir /run/sshd; exec {shutil.which('sshd')} -Def $0"
    for at, host in list(enumerate(hosts.net.hosts))[1:]:
        home = f"SetEnv XDG_CONFIG_HOME={hosts.environments[at]['XDG_CONFIG_HOME']}\n"
        (file := directory / f"sshd{at}").write_text(settings + home)
        line = *as_a_host(host, directory), "sh", "-c", serve, file
        assert "listening" in hosts.enter(start(*line, stderr=subprocess.STDOUT)).stdout.readline()
    return f"ssh -q -F {directory / 'ssh'}"


async def harm_each_in_turn(ring, **more):
    for link in ring.links:
        link.cut()
        await asyncio.sleep(1.2)
        link.mend()
        await asyncio.sleep(0.5)
    for at in range(len(ring.links)):
        ring.kill_relay(at)
        await asyncio.sleep(1.2)
        await ring.start_relays(at, **more)


async def ask(process, *words):
    """Has a `client` do something."""
    print(*words, file=process.stdin, flush=True)
    return await process.hear()


async def until(process, condition, seconds=30, *, busy=False):
    """Until the rails of a `client` are so. Returns them.

    It writes meanwhile if `busy`, since an idle connection does not ask for a stream that is lent.
    """
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition(rails := await asyncio.shield(ask(process, "rails"))):
                await asyncio.shield(ask(process, "load", 0.5) if busy else asyncio.sleep(0.05))
            return rails
    pytest.fail(f"the rails stayed {rails}")


def working(rails):
    """The paths of the forwarded rails that carry, and the kinds of the others."""
    carrying = [r for r in rails if r["state"] == "up" and "in reserve" not in r["detail"]]
    return sorted(r["detail"].split(",")[0] if ">" in r["detail"] else r["kind"] for r in carrying)


# ---- Programs ----


async def server(port=7471, encrypt=False, urls=(), peer_timeout=10):
    async with rdma.Endpoint(encrypt=encrypt, peer_timeout=peer_timeout) as endpoint:
        listener = await (endpoint.listen(*urls) if urls else endpoint.listen(port=port))
        tell("listening")
        regions = []
        async for connection in listener:
            regions.append(endpoint.register(np.zeros(4 * MIB, np.uint8), access="rw"))
            with contextlib.suppress(rdma.RdmaError):
                await connection.send(regions[-1].token)


async def keep_writing(remote):
    data = pattern(4 * MIB)
    while True:
        await asyncio.gather(remote.write(data), remote.write(data))


async def client(urls, peer_timeout=10, timeout=20):
    """Takes the words "rails", "write", "load SECONDS" and "start", for a load with no end."""
    async with rdma.Endpoint(peer_timeout=peer_timeout) as endpoint:
        try:
            connection = await endpoint.connect(*urls.split(), timeout=timeout)
        except rdma.ConnectError as error:
            return str(error)
        remote, seed = connection.attach(await connection.recv()), os.getpid()
        endless = []
        tell("connected")
        while words := (await asyncio.to_thread(sys.stdin.readline)).split():
            try:
                if words[0] == "rails":
                    tell(
                        [{name: getattr(r, name) for name in r.__slots__} for r in connection.rails]
                    )
                    continue
                if words[0] == "start":
                    endless.append(asyncio.create_task(keep_writing(remote)))
                    tell("started")
                    continue
                data, count = pattern(4 * MIB, seed := seed + 1), 0
                end = asyncio.get_running_loop().time() + float(*words[1:])
                while not count or asyncio.get_running_loop().time() < end:
                    await asyncio.gather(remote.write(data), remote.write(data))
                    count += 2 * data.nbytes
                tell(count if np.array_equal(await remote.read(), data) else "wrong bytes")
            except rdma.RdmaError as error:
                tell(str(error))
    return None


async def connected(hosts, at, to, *arguments, port=7471):
    """Starts a server on host `to`, and returns a client of it on host `at`."""
    assert await hosts.spawn(to, server, port, *arguments).hear() == "listening"
    process = hosts.spawn(at, client, f"box{to}:{port}")
    assert await process.hear() == "connected"
    return process
