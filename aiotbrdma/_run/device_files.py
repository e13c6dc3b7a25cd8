"""The files by which programs find a verbs device. No kernel makes ours, so a preloaded library
leads their paths to this tree: see _native/host/device_files.c."""

import socket
from pathlib import Path

import xxhash

from aiotbrdma import __version__
from aiotbrdma._engine.native import MOST_GIDS
from aiotbrdma._rails.verbs_ports import OWN_DEVICE


def write_tree(root: Path, megabits: int) -> None:
    host = xxhash.xxh32_digest(socket.gethostname().encode(errors="replace"))
    guid = (b"\x02\x00\xfd\x71" + host).hex(":", 2)
    port = {
        "state": "4: ACTIVE",
        "phys_state": "5: LinkUp",
        "link_layer": "Ethernet",
        "rate": f"{megabits / 1000:g} Gb/sec",
        "lid": "0x0",
        "pkeys/0": "0xffff",
        **{f"gid_attrs/types/{index}": "RoCE v2" for index in range(MOST_GIDS)},
    }
    attributes = {
        "node_type": "1: CA",
        "node_guid": guid,
        "sys_image_guid": guid,
        "node_desc": OWN_DEVICE,
        "fw_ver": __version__,
        **{f"ports/1/{name}": text for name, text in port.items()},
    }
    files = {
        **{f"sys/class/infiniband/{OWN_DEVICE}/{name}": text for name, text in attributes.items()},
        f"sys/class/infiniband_verbs/{OWN_DEVICE}/ibdev": OWN_DEVICE,
        "sys/class/infiniband_verbs/abi_version": "6",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    (root / "dev/infiniband").mkdir(parents=True)
    for node in (OWN_DEVICE, "rdma_cm"):
        (root / "dev/infiniband" / node).symlink_to("/dev/null")
    # A listing still shows the kernel's devices.
    for directory in ("dev/infiniband", "sys/class/infiniband", "sys/class/infiniband_verbs"):
        for real in Path("/", directory).glob("*"):
            if not (root / directory / real.name).exists():
                (root / directory / real.name).symlink_to(real)
