"""`aiotbrdma setup` on a host that boots systemd and udev. It changes that host for good, so it
runs only in a virtual machine that is thrown away.

The streams are the kernel driver's, on a simulated cable, and the interfaces are virtual links with
the cables' names. That cable has no bus in sysfs, so the bus is made up, and udev never hears of a
stream's service. Nor can the real modules be loaded beside it.
"""

import contextlib
import os
import pwd
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from support.topology import Host

pytestmark = [
    pytest.mark.driver,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(
        not os.environ.get("AIOTBRDMA_TEST_DISPOSABLE_HOST"), reason="needs a disposable host"
    ),
]

STREAMS, PLUGGED = (
    Path("/sys/kernel/config/thunderbolt/stream"),
    "/sys/module/tbsim/parameters/plugged",
)
TOOL = f"{sys.executable} -P -m aiotbrdma"


def sh(line, check=True, prefix=()):
    result = subprocess.run([*prefix, "sh", "-ec", line], text=True, stdout=-1, stderr=-2)
    assert not check or not result.returncode, f"{line}\n{result.stdout}"
    return result.stdout


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.5)


class Machine:
    def __init__(self, root):
        tree = Host(root)
        tree.add_controller(0, "A0")
        tree.add_cable("0-1", "B0", services=["stream"])
        (tree.sysfs / "class").symlink_to("/sys/class")
        for module in ("thunderbolt_net", "thunderbolt_stream"):
            (tree.sysfs / "module" / module).mkdir(parents=True)
        self.variables = f"AIOTBRDMA_SYSFS={tree.sysfs}"

    def boot(self):
        start = "mount -t tmpfs none /run; exec env -i container=test /lib/systemd/systemd"
        command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c"]
        self.unshare = subprocess.Popen([*command, f"{start} --unit=multi-user.target"])
        until(lambda: psutil.Process(self.unshare.pid).children())
        self.enter = (
            "nsenter",
            "-p",
            "-m",
            "-t",
            str(psutil.Process(self.unshare.pid).children()[0].pid),
        )
        until(
            lambda: (
                self.run("systemctl is-system-running", False).strip() in ("running", "degraded")
            )
        )

    def switch_off(self):
        """The kernel goes on, so what a real one would forget is removed."""
        self.unshare.kill()
        self.unshare.wait()
        until(lambda: not any(p.name().startswith("systemd") for p in psutil.process_iter()))
        sh(f"set +e; rmdir {STREAMS}/*/rdma*; ip link del tbr0; nft flush ruleset", check=False)

    def run(self, line, check=True):
        return sh(line, check, self.enter)

    def setup(self, options=""):
        user = pwd.getpwnam("owner")
        sudo = f"SUDO_UID={user.pw_uid} SUDO_GID={user.pw_gid}"
        print(said := self.run(f"{sudo} {self.variables} {TOOL} setup {options}"))
        return said

    def as_owner(self, arguments):
        return self.run(f"runuser -u owner -- env -i {self.variables} {TOOL} {arguments}", False)


def plug(number=0):
    sh(f"ip link add thunderbolt{number} type veth peer cable mtu 65520 netns far{number}")
    sh(f"ip -n far{number} link set cable up")


def is_up(number=0):
    shown = sh(f"ip address show thunderbolt{number}", False)
    return (
        all(part in shown for part in ("mtu 65520", ",UP", "inet6 fe80")) and "tentat" not in shown
    )


def has_stream():
    return sh(f"cat {STREAMS}/0-1.0/rdma9/ring_size", False) == "2048\n"


def traces():
    """All that setup may have changed."""
    return sh(
        "find /etc | grep -i aiotbrdma; grep -rl aiotbrdma /etc/ufw; ip rule; "
        "ip -o link | cut -c-70; "
        f"ip route show table all proto 171; find {STREAMS} -name 'rdma*'; "
        "iptables -S DOCKER-USER; iptables -t raw -S; pgrep -u owner",
        check=False,
    )


@pytest.fixture(scope="module")
def prepared():
    sh("useradd -m owner; chmod 755 /root; rm -rf /etc/systemd/system/*.wants; : >/etc/fstab")
    sh("systemd-machine-id-setup; modprobe -a dummy nf_tables; mkdir -p /srv/tree")
    # NetworkManager would leave virtual links alone.
    sh("ip link del veth0; : >/etc/udev/rules.d/85-nm-unmanaged.rules")
    # Emulation is slow, and these have nothing to do with the test.
    slow = "journal-catalog-update", "hwdb-update", "tmpfiles-setup", "binfmt", "journal-flush"
    sh(f"systemctl --root=/ mask ldconfig {' '.join(f'systemd-{name}' for name in slow)}")
    return Machine(Path("/srv/tree"))


@pytest.fixture
def machine(prepared):
    sh("ip netns add far0; ip netns add far1; ip -n far0 link set lo up")
    prepared.boot()
    yield prepared
    print(
        prepared.run(
            "journalctl -n 40 -t systemd -t env -t sh -t firewalld; ip address",
            False,
        )
    )
    with contextlib.suppress(AssertionError):
        prepared.setup("--undo")
    prepared.switch_off()
    sh("ip link del thunderbolt0 || :; ip link del thunderbolt1", check=False)
    sh("ip netns delete far0; ip netns delete far1")


def test_cables_streams_and_the_relay_come_return_and_go(machine):
    plug()
    sh("iptables -N DOCKER-USER")
    before = traces()
    assert "would start the relay" in machine.setup("--dry-run")
    assert traces() == before
    assert "bring thunderbolt0 up" in machine.setup()
    until(is_up)
    assert has_stream()
    device = Path("/dev/tbstream" + (STREAMS / "0-1.0/rdma9/index").read_text().strip())
    until(lambda: (device.group(), device.stat().st_mode & 0o777) == ("owner", 0o660))
    assert machine.setup().endswith("nothing to change\n")
    assert Path(PLUGGED).with_name("starts").read_text() == "0\n"  # nothing has opened it

    secret = Path("/home/owner/.config/aiotbrdma/secret").read_text().strip()
    neighbour = f"ip netns exec far0 env AIOTBRDMA_SECRET={secret} {TOOL} relay --name far"
    with subprocess.Popen(neighbour.split(), stdout=-1, text=True) as far:
        try:
            address = far.stdout.readline().split(" at ")[1].split(";")[0]

            def is_reached():
                return "refused" in sh(f"timeout 2 bash -c ': </dev/tcp/{address}/9'", False)

            until(is_reached)
            sh(f"ip link del thunderbolt0; echo 0 >{PLUGGED}")
            # As when the cable returns under another name.
            until(lambda: not sh(f"rmdir {STREAMS}/0-1.0/rdma9", False))
            sh(f"echo 1 >{PLUGGED}")
            plug(), plug(1)
            until(lambda: is_up(0) and is_up(1) and has_stream() and is_reached())

            machine.run("systemctl restart aiotbrdma-setup aiotbrdma-relay")
            until(lambda: "far" in machine.as_owner("hosts"))
            machine.switch_off()
            sh("ip link del thunderbolt0; ip link del thunderbolt1; iptables -N DOCKER-USER")
            plug()
            machine.boot()
            until(lambda: is_up() and has_stream() and is_reached())
            assert "10.171.0.0/16" in sh("iptables -S DOCKER-USER")
            assert "aiotbrdma" not in machine.run("systemctl --failed")
        finally:
            far.kill()
    machine.setup("--undo")
    until(lambda: not sh("pgrep -u owner", False))
    assert without_numbers(traces()) == without_numbers(before)
    assert "aiotbrdma" not in machine.run("systemctl list-units --all --state=loaded")


def without_numbers(traces):
    """A replugged interface has another index, and keeps the queue that it got."""
    return re.sub(r"(?m)^\d+: (\w+)(@\w+)?| qdisc.*", r"\1", traces)


@pytest.mark.parametrize("manager", ["NetworkManager", "systemd-networkd"])
def test_a_network_manager_takes_nothing_away(machine, manager):
    # As a server's image has it.
    Path("/etc/systemd/network/89-all.network").write_text(
        "[Match]\nType=ether\n[Network]\nDHCP=yes\n"
    )
    machine.run(f"systemctl start dbus {manager}")
    assert f"have {manager} read" in machine.setup()
    kept = sh("ip rule; ip route show proto 171")
    assert "1710" in kept
    plug()
    until(is_up)
    if manager == "NetworkManager":
        until(
            lambda: (
                "thunderbolt0:connected:aiotbrdma"
                in machine.run("nmcli -t -f DEVICE,STATE,CONNECTION d")
            )
        )
    else:
        until(lambda: "70-aiotbrdma.network" in machine.run("networkctl status thunderbolt0"))
    machine.run(f"systemctl restart {manager}")
    time.sleep(5)
    until(lambda: is_up() and sh("ip rule; ip route show proto 171") == kept)


@pytest.mark.parametrize("firewall", ["ufw", "firewalld", "Docker"])
def test_a_firewall_makes_room_for_the_cluster_alone(machine, firewall):
    """The host forwards everything, so only the firewall decides. A refusal is an answer."""
    for side in (0, 1):
        plug(side)
        for network in ("10.171", "10.9"):
            sh(f"ip address add {network}.{side}.1/24 dev thunderbolt{side}")
            sh(f"ip -n far{side} address add {network}.{side}.2/24 dev cable")
        sh(f"ip link set thunderbolt{side} up; ip a add fe80::1/64 dev thunderbolt{side} nodad")
        for network in ("10.171", "10.9"):
            sh(f"ip -n far{side} route add {network}.0.0/16 via {network}.{side}.1")
    machine.run(
        {
            "ufw": "ufw --force enable",
            "firewalld": "systemctl start dbus firewalld",
            "Docker": "iptables -P FORWARD DROP; iptables -N DOCKER-USER; "
            "iptables -A FORWARD -j DOCKER-USER",
        }[firewall]
    )

    if firewall == "firewalld":
        until(lambda: machine.run("firewall-cmd --state", False) == "running\n", 150)

    def passing():
        sh("sysctl net.ipv4.ip_forward=1")
        places = (
            "10.171.0.1/9 10.171.1.2/9 10.9.0.1/9 10.9.1.2/9 fe80::1%cable/7599 fe80::1%cable/9"
        )
        probe = "ip netns exec far0 timeout 3 bash -c ': </dev/tcp/{}'"
        return {place for place in places.split() if "refused" in sh(probe.format(place), False)}

    before = passing()
    assert "10.171.1.2/9" not in before
    # The relay would refuse the addresses that were given by hand.
    with contextlib.suppress(AssertionError):
        machine.setup()
    assert passing() == before | {"10.171.0.1/9", "10.171.1.2/9", "fe80::1%cable/7599"}
    assert "firewall" not in (again := machine.setup("--dry-run"))
    assert not re.search("ufw|Docker|untracked", again)
    machine.setup("--undo")
    assert passing() == before
    machine.run("sysctl net.ipv4.ip_forward=0" + "; ufw disable" * (firewall == "ufw"))
