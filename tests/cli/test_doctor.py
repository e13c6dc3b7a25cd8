"""`aiotbrdma doctor` and `aiotbrdma setup`, on made-up hosts."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from aiotbrdma import thunderbolt
from aiotbrdma._cli import command

from support.processes import python, run_command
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


def half_speed(root):
    return one_cable(root, speed=10)


def no_rings_left(root):
    host = one_cable(root, interface="thunderbolt0")
    host.add_stream("0-2.1", "theirs", 0, hopid=9)
    host.add_stream("0-2.1", "also", 1, hopid=10)
    return host


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(host, name, *options):
        for variable, value in host.environment.items():
            monkeypatch.setenv(variable, value)
        rules = ["--rules-dir", str(tmp_path / "rules")] * (name == "setup")
        return CliRunner().invoke(command, [name, *rules, *options], catch_exceptions=False)

    return run


def problems(result):
    findings = json.loads(result.stdout)["findings"]
    assert {"memlock", "shm", "secret", "verbs"} <= {finding["topic"] for finding in findings}
    wrong = [finding for finding in findings if finding["status"] == "problem"]
    assert all(finding["fix"] for finding in wrong)
    assert result.exit_code == bool(wrong)
    return [f["text"] for f in wrong if f["topic"] in ("thunderbolt", "cable", "stream", "rings")]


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
        (one_cable, ["has no stream"], "HopID 10", ours("0-2.1", 9, 10), []),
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
            ours("0-2.1", 9, 10),
            ["at 20 Gb/s"],
        ),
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
    if make is not no_stream_driver:
        assert "nothing to change" in run(host, "setup").output
    assert run(host, "setup", "--undo").exit_code == 0
    assert (streams(), list(tmp_path.glob("rules/*"))) == (at_first, [])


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
    unit = run(host, "setup", "--systemd", "--streams", "2", "--group", "root").stdout
    assert "-m aiotbrdma setup --group root --streams 2\n" in unit
    assert "no such group" in run(host, "setup", "--group", "no one's").output


def test_doctor_warns_of_a_secret_that_others_may_read(run, tmp_path, monkeypatch):
    monkeypatch.delenv("AIOTBRDMA_SECRET")
    path = Path(run(host := no_thunderbolt(tmp_path), "secret", "--path").stdout.strip())
    path.chmod(0o644)
    assert f"fix: chmod 600 {path}" in run(host, "doctor").stdout


def test_with_a_peer_doctor_tests_each_rail_by_itself(hosts):
    hosts.join(1000, 200)

    def examine(**options):
        result = run_command("doctor", "10.77.0.2", "--json", namespace=hosts.hosts[0], **options)
        return [f for f in json.loads(result.stdout)["findings"] if f["topic"] in ("peer", "rail")]

    with python("-m", "aiotbrdma", "doctor", "--listen", namespace=hosts.hosts[1]) as peer:
        next(line for line in peer.stdout if line.startswith("listening"))
        _, *rails = examine()
        assert sorted(rail["text"].split(": ")[0][-5:] for rail in rails) == ["rail0", "rail1"]
        assert all("data verified" in rail["text"] for rail in rails)
        assert all(link.bytes_sent() > 10e6 for link in hosts.links)
        (refusal,) = examine(env={"AIOTBRDMA_SECRET": "another secret altogether"})
        assert (refusal["status"], "different secret" in refusal["text"]) == ("problem", True)
