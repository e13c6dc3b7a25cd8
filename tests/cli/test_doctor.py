"""`aiotbrdma doctor` and `aiotbrdma setup`, on made-up hosts."""

import asyncio
import fcntl
import grp
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from aiotbrdma import thunderbolt
from aiotbrdma._cli import command
from aiotbrdma._setup import system_files

from support.processes import python, run_command, spawn
from support.topology import Host

INTEL = ("0x8086", "0x9a1b")


def no_thunderbolt(root):
    return Host(root, stream_driver=False)


def no_stream_driver(root):
    (host := Host(root, stream_driver=False)).add_controller(0, "A0")
    host.add_cable("0-2", "B0", services=["network"])
    return host


def no_peer(root):
    (host := Host(root)).add_controller(0, "A0")
    host.add_dock("0-2")
    return host


def peer_without_driver(root):
    (host := Host(root)).add_controller(0, "A0")
    host.add_cable("0-2", "B0", services=["network"])
    return host


def one_cable(root, **options):
    (host := Host(root)).add_controller(0, "A0")
    host.add_cable("0-2", "B0", **options)
    return host


def two_cables(root):
    (host := one_cable(root, interface="thunderbolt0")).add_controller(1, "A1", pci=INTEL, iommu=0)
    host.add_cable("1-3", "B1", services=["stream"])
    return host


def managed_by_firmware(root):
    (host := Host(root)).add_controller(0, "A0", pci=("0x8086", "0x1137"), firmware=True)
    host.add_cable("0-1", "B0", interface="thunderbolt0")
    return host


def two_cables_on_one_controller(root):
    (host := Host(root)).add_controller(0, "A0", pci=INTEL)
    host.add_cable("0-1", "B0")
    host.add_cable("0-3", "B1")
    return host


def through_a_dock(root):
    (host := Host(root)).add_controller(0, "A0", pci=INTEL)
    host.add_dock("0-1")
    host.add_cable("0-301", "B0")
    return host


def beside_a_stream_of_the_users(root):
    (host := Host(root)).add_controller(0, "A0", pci=INTEL)
    host.add_cable("0-1", "B0")
    host.add_stream("0-1.1", "left", 7, hopid=10)
    (host.streams / "coupling" / "0-1.0_0-3.0" / "data").mkdir(parents=True)
    return host


def half_speed(root):
    return one_cable(root, speed=10)


def no_rings_left(root):
    host = one_cable(root, interface="thunderbolt0")
    host.add_stream("0-2.1", "theirs", 0, hopid=9)
    host.add_stream("0-2.1", "also", 1, hopid=10)
    return host


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(host, name, *options, has_devices=True):
        for stream in thunderbolt.read_topology(**host.roots).streams * has_devices:
            stream.device.touch()  # as the kernel does
        for variable, value in host.environment.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(system_files, "RULES_DIRECTORY", tmp_path / "rules")
        monkeypatch.setattr(system_files, "UNITS_DIRECTORY", tmp_path / "units")
        places = [f"--{kind}-dir={tmp_path / kind}" for kind in ("rules", "units")]
        arguments = [name, *places * (name == "setup"), *options]
        return CliRunner().invoke(command, arguments, catch_exceptions=False)

    return run


def problems(result):
    findings = json.loads(result.stdout)["findings"]
    assert {"memlock", "shm", "secret", "verbs"} <= {finding["topic"] for finding in findings}
    wrong = [finding for finding in findings if finding["status"] == "problem"]
    assert all(finding["fix"] for finding in wrong)
    assert result.exit_code == bool(wrong)
    assert not any(re.search("link set .* down|rmmod", finding["fix"]) for finding in findings)
    topics = ("thunderbolt", "cable", "stream", "rings", "setup")
    return [finding["text"] for finding in wrong if finding["topic"] in topics]


def streams():
    return [
        (f"{s.service}/{s.name}", s.in_hopid, s.out_hopid)
        for s in thunderbolt.read_topology().streams
    ]


def ours(service, *hopids):
    return [(f"{service}/rdma{hopid}", hopid, hopid) for hopid in hopids]


@pytest.mark.parametrize(
    ("make", "before", "said", "made", "after"),
    [
        (no_thunderbolt, [], "no Thunderbolt or USB4 controller", [], []),
        (
            no_stream_driver,
            ["CONFIG_USB4_STREAM"],
            "CONFIG_USB4_STREAM",
            [],
            ["CONFIG_USB4_STREAM"],
        ),
        (no_peer, ["no cable leads"], "no cable leads", [], ["no cable leads"]),
        (peer_without_driver, ["has not loaded"], "setup` on hostb", [], ["has not loaded"]),
        (one_cable, ["has no stream"], "HopID 9", ours("0-2.1", 9), []),
        (managed_by_firmware, [], "kept for thunderbolt-net", [], []),
        (
            two_cables_on_one_controller,
            ["0-1 has no", "0-3 has no"],
            "HopID 10",
            ours("0-1.1", 9, 10) + ours("0-3.1", 9, 10),
            [],
        ),
        (
            two_cables,
            ["0-2 has no", "1-3 has no"],
            "HopID 12",
            ours("0-2.1", 9) + ours("1-3.0", 9, 10, 11, 12),
            [],
        ),
        (
            half_speed,
            ["at 20 Gb/s", "has no stream"],
            "HopID 9",
            ours("0-2.1", 9),
            ["at 20 Gb/s"],
        ),
        (through_a_dock, ["has no stream"], "HopID 9", ours("0-301.1", 9), []),
        (beside_a_stream_of_the_users, [], "HopID 12", ours("0-1.1", 9, 11, 12), []),
        (no_rings_left, ["no DMA ring left"], "70-aiotbrdma.rules", [], ["no DMA ring left"]),
    ],
)
def test_doctor_finds_what_is_wrong_and_setup_mends_what_it_can(
    run, tmp_path, make, before, said, made, after
):
    def check_doctor(expected):
        found = problems(run(host, "doctor", "--json"))
        assert all(part in text for part, text in zip(expected, found, strict=True))
        assert all(text in run(host, "doctor").stdout for text in found)

    host = make(tmp_path)
    check_doctor(before)
    at_first = streams()
    assert said in run(host, "setup", "--dry-run").output
    assert (streams(), (tmp_path / "rules").exists()) == (at_first, False)
    assert said in run(host, "setup").output
    assert sorted(streams()) == sorted(at_first + made)
    check_doctor(after)
    assert "nothing to change" in run(host, "setup").output
    assert run(host, "setup", "--undo").exit_code == 0
    assert (streams(), list(tmp_path.rglob("*aiotbrdma[-.]*"))) == (at_first, [])


def test_setup_follows_a_replugged_cable_and_leaves_other_streams_their_hopids(run, tmp_path):
    host = one_cable(tmp_path)
    host.add_stream("0-2.7", "rdma9", 0)
    host.add_stream("0-2.1", "theirs", 1)
    run(host, "setup", "--streams", "2", "--group", "root")
    assert streams() == [*ours("0-2.1", 10, 11), ("0-2.1/theirs", 9, 9)]
    assert (
        'KERNEL=="tbstream[0-9]*", MODE="0660", GROUP="root"'
        in next(tmp_path.glob("rules/*")).read_text()
    )
    assert "no such group" in run(host, "setup", "--group", "no one's").output


def settings():
    return [(s.name, s.ring_size, s.busy_poll) for s in thunderbolt.read_topology().streams]


def test_busy_poll_lasts_until_it_is_turned_off(run, tmp_path):
    host = one_cable(tmp_path)
    run(host, "setup", "--busy-poll")
    assert "nothing to change" in run(host, "setup").output
    assert settings() == [("rdma9", 2048, True)]
    run(host, "setup", "--no-busy-poll")
    assert settings() == [("rdma9", 2048, False)]


def test_streams_take_the_ring_of_thunderbolt_net_only_when_asked_to(run, tmp_path):
    host = one_cable(tmp_path)
    assert "no DMA ring for thunderbolt-net" in run(host, "setup", "--streams", "2").output
    assert streams() == ours("0-2.1", 10, 9)


def test_doctor_notices_a_missing_thunderbolt_net(run, tmp_path):
    assert "has no thunderbolt-net" in run(one_cable(tmp_path / "a"), "doctor").stdout
    host = one_cable(tmp_path / "b", interface="thunderbolt0")
    assert "has no thunderbolt-net" not in run(host, "doctor").stdout


def test_a_stream_in_use_is_not_removed(run, tmp_path):
    host = one_cable(tmp_path)
    host.add_stream("0-2.1", "rdma9", 0)
    host.add_stream("0-2.1", "rdma10", 1, hopid=10)
    with open(host.dev / "tbstream1", "w") as device:
        fcntl.flock(device, fcntl.LOCK_EX)
        result = run(host, "setup")
    assert (result.exit_code, f"in use by process {os.getpid()}" in result.output) == (1, True)
    assert settings() == [("rdma10", 256, False), ("rdma9", 2048, False)]


# As the first release wrote them.
OLD_RULE = 'KERNEL=="tbstream[0-9]*", MODE="0660", GROUP="{0}", TAG+="uaccess"\n'
OLD_UNIT = "[Service]\nExecStart=/home/u/rdma/bin/python -m aiotbrdma setup --group {0}{1}\n"


def users_group():
    return next(group for group in grp.getgrall() if group.gr_gid > 999)


@pytest.mark.parametrize(("options", "hopids"), [("", [9]), (" --streams 2", [10, 9])])
def test_what_the_first_release_left_is_mended_and_undone(run, tmp_path, options, hopids):
    host, group = one_cable(tmp_path), users_group()
    host.add_stream("0-2.1", "rdma9", 0)
    host.add_stream("0-2.1", "rdma10", 1, hopid=10)
    rule, unit = tmp_path / "rules/70-aiotbrdma.rules", tmp_path / "units/aiotbrdma-setup.service"
    for directory in (rule.parent, unit.parent / "multi-user.target.wants"):
        directory.mkdir(parents=True)
    rule.write_text(OLD_RULE.format(group.gr_name))
    unit.write_text(OLD_UNIT.format(group.gr_name, options))
    (directory / unit.name).symlink_to(unit)
    found = " ".join(problems(run(host, "doctor", "--json")))
    assert "only 256 frames" in found

    run(host, "setup", "--group", group.gr_name)
    assert problems(run(host, "doctor", "--json")) == []
    assert settings() == [(f"rdma{hopid}", 2048, False) for hopid in hopids]
    assert f'RUN+="/bin/chgrp {group.gr_gid} $devnode"' in rule.read_text()
    assert re.findall(r"^Exec\w+=-?(\S+)", unit.read_text(), re.M) == ["/sbin/modprobe", "/bin/sh"]
    assert "nothing to change" in run(host, "setup", "--group", group.gr_name).output
    run(host, "setup", "--undo")
    assert (streams(), list(tmp_path.rglob("*aiotbrdma[-.]*"))) == ([], [])


# What release 0.2 wrote, but for its script.
LATER_UNIT = """\
# It does what `aiotbrdma setup --streams 2 --busy-poll` does, which also keeps this file
[Service]
ExecStart=/bin/sh -c 'true'
"""


def test_the_choices_in_a_unit_of_the_second_release_last(run, tmp_path):
    (unit := tmp_path / "units/aiotbrdma-setup.service").parent.mkdir()
    unit.write_text(LATER_UNIT)
    host = one_cable(tmp_path)
    for _ in range(2):
        run(host, "setup")
        assert settings() == [("rdma10", 2048, True), ("rdma9", 2048, True)]


def test_options_that_the_user_gave_the_relay_last(run, tmp_path):
    run(host := one_cable(tmp_path), "setup")
    unit = tmp_path / "units/aiotbrdma-relay.service"
    text = unit.read_text().replace("aiotbrdma relay\n", "aiotbrdma relay --network 10.9.0.0/16\n")
    unit.write_text(text)
    assert "nothing to change" in run(host, "setup").output
    assert str(system_files.network_of(unit.read_text())) == "10.9.0.0/16"


def test_root_is_never_left_running_what_others_can_change(run, tmp_path, monkeypatch):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    monkeypatch.setattr("sys.path", ["", str(tmp_path / "open")])
    monkeypatch.setattr("os.getuid", lambda: 0)
    monkeypatch.delenv("SUDO_UID", raising=False)
    with pytest.raises(PermissionError, match="would run as root"):
        run(host := one_cable(tmp_path), "setup")
    assert not list(tmp_path.glob("units/*"))
    monkeypatch.setenv("SUDO_UID", "65534")
    run(host, "setup")
    assert "User=nobody" in (tmp_path / "units/aiotbrdma-relay.service").read_text()
    unit = tmp_path / "units/aiotbrdma-setup.service"
    assert "python" not in unit.read_text()
    unit.chmod(0o666)
    run(host, "setup")
    assert unit.stat().st_mode & 0o777 == 0o644


def test_a_check_that_breaks_spares_the_others(run, tmp_path, monkeypatch):
    monkeypatch.setattr("aiotbrdma._cli.checks.read_interfaces", lambda _: [][0])
    result = run(no_thunderbolt(tmp_path), "doctor", "--json")
    assert problems(result) == []
    assert "could not be checked" in result.stdout


def run_unit(unit):
    script = re.search(r"ExecStart=/bin/sh -c '(.*)'", unit.replace("\\\n", " "))[1]
    subprocess.run(["sh", "-c", script.replace("$$", "$").replace("%%", "%")], check=True)


@pytest.mark.parametrize("options", [[], ["--streams", "3", "--busy-poll"]])
@pytest.mark.parametrize("make", [two_cables, managed_by_firmware, beside_a_stream_of_the_users])
def test_the_unit_makes_what_setup_makes(run, tmp_path_factory, make, options):
    host = make(tmp_path_factory.mktemp("host"))
    unit = run(host, "setup", "--systemd", *options).stdout
    run_unit(unit)
    by_unit = streams(), settings()
    run(host, "setup", "--undo")
    run(host, "setup", *options)
    assert by_unit == (streams(), settings())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("option", ["--systemd", "--relay-unit"])
def test_systemd_accepts_the_unit(run, tmp_path_factory, option):
    directory = tmp_path_factory.mktemp("host")
    unit = directory / "aiotbrdma-setup.service"
    unit.write_text(run(two_cables(directory), "setup", option).stdout)
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (verdict.returncode, unit.name in verdict.stderr) == (0, False)


def test_doctor_mends_a_secret_that_others_may_read(run, tmp_path, monkeypatch):
    monkeypatch.delenv("AIOTBRDMA_SECRET")
    path = Path(run(host := no_thunderbolt(tmp_path), "secret", "--path").stdout.strip())
    path.chmod(0o644)
    run(host, "doctor")
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_with_a_peer_doctor_tests_each_rail_by_itself(hosts):
    hosts.join(1000, 200)

    def examine(**options):
        result = run_command("doctor", "10.77.0.2", "--json", namespace=hosts.hosts[0], **options)
        return [f for f in json.loads(result.stdout)["findings"] if f["topic"] in ("peer", "rail")]

    with python("-m", "aiotbrdma", "doctor", "--listen", namespace=hosts.hosts[1]) as peer:
        next(line for line in peer.stdout if line.startswith("listening"))
        _, *rails = examine()
        assert sorted(rail["text"].split(": ")[0].partition("=")[2] for rail in rails) == [
            "rail0 (encrypted)",
            "rail1 (encrypted)",
        ]
        assert all("data verified" in rail["text"] for rail in rails)
        assert all(link.bytes_sent() > 10e6 for link in hosts.links)
        (refusal,) = examine(env={"AIOTBRDMA_SECRET": "another secret altogether"})
        assert (refusal["status"], "different secret" in refusal["text"]) == ("problem", True)


@pytest.mark.slow
def test_doctor_goes_on_when_rails_go_during_their_tests(hosts):
    hosts.join(200, 200, 200)
    with python("-m", "aiotbrdma", "doctor", "--listen", namespace=hosts.hosts[1]) as peer:
        next(line for line in peer.stdout if line.startswith("listening"))
        with spawn(retire_each_rail_but_one, namespace=hosts.hosts[0]) as doctor:
            findings = json.loads(doctor.stdout.read())
    assert [status for status, _ in findings] == ["ok", "ok"], findings
    assert "data verified" in findings[-1][1]


async def retire_each_rail_but_one():
    from aiotbrdma._cli import doctor

    check = doctor._check_rail

    async def retiring(connection, rail, *rest):
        checking = asyncio.create_task(check(connection, rail, *rest))
        await asyncio.sleep(0.1)
        if len(connection.rails) > 1:
            await connection.remove_rail(rail.url)
        return await checking

    doctor._check_rail = retiring
    return [(finding.status, finding.text) for finding in await doctor._check_peer(["10.77.0.2"])]


def test_doctor_draws_the_cables_and_names_the_relay_where_it_would_help(run, tmp_path):
    host = one_cable(tmp_path, peer="left")
    assert "only by relays" not in run(host, "doctor").stdout
    host.add_cable("0-3", "C0", peer="right")
    output = run(host, "doctor").stdout
    assert re.search(r"\[0-2\] ===== left\n.*\[0-3\] ===== right", output)
    assert "only by relays\n               fix: sudo aiotbrdma setup, on every host" in output


def test_doctor_names_what_a_container_lacks(run, tmp_path):
    host = one_cable(tmp_path / "bare", interface="thunderbolt0")
    shutil.rmtree(host.streams)
    (host.sysfs / "module" / "thunderbolt_stream").mkdir(parents=True)
    [text] = problems(run(host, "doctor", "--json"))
    assert "is loaded, but" in text
    (host := one_cable(tmp_path / "mounted", interface="thunderbolt0")).add_stream("0-2.1", "s", 0)
    [text] = problems(run(host, "doctor", "--json", has_devices=False))
    assert "that file is missing" in text
    assert not problems(run(host, "doctor", "--json"))


@pytest.mark.parametrize("library", ["LIBRARY", "MANAGER_LIBRARY"])
def test_doctor_tells_how_to_get_a_library_that_was_not_built(run, tmp_path, monkeypatch, library):
    monkeypatch.setattr(f"aiotbrdma._run.launcher.{library}", tmp_path / "absent")
    findings = json.loads(run(no_thunderbolt(tmp_path), "doctor", "--json").stdout)["findings"]
    [found] = [finding for finding in findings if finding["topic"] == "run"]
    assert (found["status"], "librdmacm-dev" in found["fix"]) == ("note", True)
