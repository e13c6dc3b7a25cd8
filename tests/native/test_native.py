"""The C tests: the simulator, the sanitizers, the fuzz targets, and arithmetic on other CPUs."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest

from support.native import build, make, need
from support.processes import ROOT, TESTS

pytestmark = pytest.mark.timeout(600)


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_simulator_agrees_with_its_model():
    assert output_of(build("simulator"), "0", "10000") == "10000 seeds passed\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "seeds"),
    [
        ("simulator-asan", 5000),
        ("threads-asan", 100),
        ("threads-tsan", 25),
        ("sleeping_driver-asan", 60),
        ("sleeping_driver-tsan", 30),
        ("spinning-asan", 5),
        ("pairs-asan", 40),
        ("pairs-tsan", 10),
        ("groups-asan", 150),
        ("groups-tsan", 20),
        ("tags-asan", 40),
        ("tags-tsan", 12),
        ("tunnels-asan", 30),
        ("tunnels-tsan", 10),
    ],
)
def test_sanitizers_find_nothing(program, seeds):
    assert output_of(build(program), "0", str(seeds)) == f"{seeds} seeds passed\n"


PLANTED_FAULTS = {
    "a stripe that comes twice is applied twice": (
        "target.c",
        "(receipt->sequence == frame->sequence && receipt->done)) {",
        "false) {",
    ),
    "a payload is not verified in its place": (
        "link_rx.c",
        "checked && rx->crc != rx->frame.payload_crc",
        "checked && false",
    ),
    "an overtaken copy goes on storing": (
        "link_rx.c",
        "        link_rx_divert(rival);\n",
        "",
    ),
    "a write does not wait for a read": (
        "order.c",
        "(modifies(op) || modifies(earlier))",
        "modifies(earlier)",
    ),
    "a stripe does not wait for its predecessor": (
        "target.c",
        "if (frame->after && !before) {",
        "if (frame->after && !before && (frame->flags & FLAG_NEEDS_SUCCESS)) {",
    ),
    "a held stripe's status is lost with its rail": (
        "stripe.c",
        "if (stripe->is_due) {",
        "if (false) {",
    ),
    "the target holds less than the sender counts on": (
        "holding.c",
        "> HELD_BYTES - session->holding_bytes",
        "+ session->holding_bytes > HELD_BYTES - 8",
    ),
    "a stripe takes the rows of another": (
        "rows.c",
        "link->rx.rows_sequence == frame->sequence ?",
        "frame ?",
    ),
    "a cancelled buffer stays in the batch": (
        "op.c",
        "    detach_from_rails(op);\n    op_report",
        "    op_report",
    ),
    "a read ends while a copy of it is on its way": (
        "stripe.c",
        "stripe->frame.type == FRAME_READ && stripe->was_resent",
        "false",
    ),
    "a read that has ended is still answered": (
        "transmit.c",
        "target_read_is_over(session, answer->sequence)",
        "false",
    ),
    "an answer to a read that has ended stays in the batch": (
        "target.c",
        "return end_read(session, frame->sequence);",
        "return end_read(session, 0);",
    ),
    "a message heeds only the last write before it": (
        "target.c",
        "status || (before && before->chain_has_failed)",
        "status || (before && false)",
    ),
    "a message starts after a refusal": (
        "send_queue.c",
        "!op || channel->halts ||",
        "!op ||",
    ),
    "a closed region is still stored to": (
        "access.c",
        "link_rx_divert(link);",
        "{}",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", PLANTED_FAULTS)
@pytest.mark.of_tests
def test_the_simulator_catches_a_planted_fault(fault, tmp_path):
    name, right, wrong = PLANTED_FAULTS[fault]
    source = (ROOT / "_native" / "core" / name).read_text()
    assert source.count(right) == 1
    (planted := tmp_path / name).write_text(source.replace(right, wrong))
    build("simulator")
    simulator = make(planted.with_suffix(""), f"PLANTED={planted}")
    result = subprocess.run([simulator, "0", "10000"], capture_output=True, text=True)
    seed = re.search(r"seed (\d+) failed", result.stderr)[1]
    assert (
        subprocess.run([simulator, seed, "1"], capture_output=True, text=True).stderr
        == result.stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    sorted(
        path.stem for path in (TESTS / "native" / "fuzz").iterdir() if path.suffix in (".c", ".py")
    ),
)
def test_a_short_fuzz_finds_nothing(target):
    need("clang")
    if (TESTS / "native" / "fuzz" / f"{target}.c").exists():
        build(f"fuzz-{target}")
    elif not importlib.util.find_spec("atheris"):
        pytest.skip("needs atheris")
    make(f"fuzz-{target}", "SECONDS=5", "SEED=1", f"PYTHON={sys.executable}")


DIGEST = "digest 7a245788\n"


@pytest.mark.slow
def test_the_cpus_instructions_agree_with_the_portable_code():
    assert output_of(build("arithmetic")).endswith(DIGEST)


@pytest.mark.slow
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="emulates other CPUs from x86-64")
def test_other_cpus_give_the_same_bits():
    need("qemu-x86_64", "qemu-aarch64", "aarch64-linux-gnu-gcc")
    # The digits are the methods of crc32c.h that the CPU has. 2 is PMULL.
    on_arm = output_of("qemu-aarch64", build("arithmetic-arm64"))
    assert on_arm == f"checksums 012 vectors 1 {DIGEST}"
    for cpu, has in [
        ("qemu64", "0 vectors 0"),
        ("Nehalem", "01 vectors 0"),
        ("max,-vpclmulqdq", "01 vectors 1"),
    ]:
        on_x86 = output_of("qemu-x86_64", "-cpu", cpu, build("arithmetic"))
        assert on_x86 == f"checksums {has} {DIGEST}"
