"""Hosts as network namespaces, joined by shaped virtual links. This needs root."""

import contextlib
import os
import secrets
import shutil
import subprocess

PORT = 7471


def why_unavailable():
    if os.geteuid() or not shutil.which("tc"):
        return "network namespaces need root and iproute2"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "this container may not make network namespaces"
    return None


def _run(command):
    subprocess.run(command.split(), check=True)


def _bytes_sent(host, interface):
    path = f"/sys/class/net/{interface}/statistics/tx_bytes"
    return int(subprocess.check_output(["ip", "netns", "exec", host, "cat", path]))


class Link:
    def __init__(self, name, hosts, addresses, megabits, burst_ms):
        self.name, self.hosts, self.addresses = name, hosts, addresses
        self.url = f"tcp://{addresses[1]}:{PORT}"
        self._burst_ms = burst_ms
        _run(f"ip link add {name} netns {hosts[0]} type veth peer {name} netns {hosts[1]}")
        for host, address in zip(hosts, addresses, strict=True):
            _run(f"ip -n {host} address add {address}/24 dev {name}")
            _run(f"ip -n {host} link set {name} mtu 9000 up")
        self.shape(megabits)

    def shape(self, megabits, burst_bytes=None):
        self.megabits = megabits
        burst = burst_bytes or max(int(megabits * 125 * self._burst_ms), 128 << 10)
        shaper = f"tbf rate {megabits}mbit burst {burst} latency 10ms"
        for host in self.hosts if megabits else ():
            _run(f"tc -n {host} qdisc replace dev {self.name} root {shaper}")

    def strip(self):
        """Leaves it as a first plugging does."""
        for host in self.hosts:
            _run(f"ip -4 -n {host} address flush dev {self.name}")

    def cut(self):
        _run(f"ip -n {self.hosts[0]} link set {self.name} down")

    def silence(self, ends=(0, 1)):
        """Drops what these ends receive, with no sign to either."""
        chain = f"type filter hook prerouting priority 0; iifname {self.name} drop;"
        rules = f"table inet {self.name} {{ chain drops {{ {chain} }}; }}"
        for end in ends:
            subprocess.run(["ip", "netns", "exec", self.hosts[end], "nft", rules], check=True)

    def mend(self):
        _run(f"ip -n {self.hosts[0]} link set {self.name} up")
        for host in self.hosts:
            command = f"ip netns exec {host} nft delete table inet {self.name}"
            subprocess.run(command.split(), capture_output=True)

    def bytes_sent(self, end=0):
        return _bytes_sent(self.hosts[end], self.name)


class Network:
    def __init__(self, hosts=2):
        self.hosts = [f"tbr-{secrets.token_hex(3)}-{number}" for number in range(hosts)]
        self.links = []

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for host in self.hosts:
                _run(f"ip netns add {host}")
                stack.callback(_run, f"ip netns delete {host}")
                _run(f"ip -n {host} link set lo up")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def cable_in_line(self, megabits, *, ring=False, prefix="rail"):
        """Link I joins host I and the next. No host forwards IP."""
        for at in range(len(self.hosts) - (not ring)):
            self.join(megabits, between=(at, (at + 1) % len(self.hosts)), prefix=prefix)

    def forward_along_line(self):
        """With no relay."""
        for at, host in enumerate(self.hosts):
            _run(f"ip netns exec {host} sysctl -q net.ipv4.ip_forward=1")
            for far in set(range(len(self.links))) - {at - 1, at}:
                via = self.links[at].addresses[1] if far > at else self.links[at - 1].addresses[0]
                _run(f"ip -n {host} route add 10.77.{far}.0/24 via {via}")

    def add_switch(self, megabits):
        """Ethernet between all hosts. Returns their addresses on it."""
        switch = f"{self.hosts[0]}-switch"
        _run(f"ip netns add {switch}")
        self._stack.callback(_run, f"ip netns delete {switch}")
        _run(f"ip -n {switch} link add switch up type bridge")
        for at, host in enumerate(self.hosts):
            _run(f"ip -n {host} link add eth0 type veth peer port{at} netns {switch}")
            _run(f"ip -n {switch} link set port{at} master switch up")
            _run(f"ip -n {host} address add 10.78.0.{at + 1}/24 dev eth0")
            shaper = f"tbf rate {megabits}mbit burst 262144 latency 10ms"
            _run(f"tc -n {host} qdisc add dev eth0 root {shaper}")
            _run(f"ip -n {host} link set eth0 up")
        return [f"10.78.0.{at + 1}" for at in range(len(self.hosts))]

    def bytes_on_switch(self):
        return sum(_bytes_sent(host, "eth0") for host in self.hosts)

    def join(self, *megabits, between=(0, 1), burst_ms=4, one_subnet=False, prefix="rail"):
        """Adds one link for each rate (0 for no shaping), and returns their URLs."""
        for rate in megabits:
            number = len(self.links)
            subnet, first = (0, 2 * number + 1) if one_subnet else (number, 1)
            addresses = [f"10.77.{subnet}.{first + end}" for end in (0, 1)]
            hosts = [self.hosts[at] for at in between]
            self.links.append(Link(f"{prefix}{number}", hosts, addresses, rate, burst_ms))
        return [link.url for link in self.links[-len(megabits) :]]
