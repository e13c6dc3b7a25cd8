"""Variables from a user's earlier set-up, which would keep a program off the device."""

import re
from collections.abc import Callable, Iterator, Mapping

from aiotbrdma._errors import printable
from aiotbrdma._rails.verbs_ports import OWN_DEVICE


def _is_left_out(listed: str, is_ours: Callable[[str], object]) -> bool:
    """Of a list with commas, which a `^` turns into one of exclusions."""
    is_named = any(is_ours(word.strip()) for word in listed.lstrip("^=").split(","))
    return is_named == listed.startswith("^")


def _nccl_leaves_out(listed: str) -> bool:
    """Its names are prefixes, unless a `=` comes first."""
    matches = OWN_DEVICE.__eq__ if "=" in listed[:2] else OWN_DEVICE.startswith
    return _is_left_out(listed, lambda word: word and matches(word.partition(":")[0]))


_TURNS_OFF: dict[str, tuple[str, Callable[[str], bool]]] = {
    "NCCL_IB_DISABLE": ("NCCL", lambda value: value != "0"),
    "NCCL_IB_HCA": ("NCCL", _nccl_leaves_out),
    "NCCL_NET": ("NCCL", lambda value: value.upper() != "IB"),
    "GGML_RDMA_DEV": ("llama.cpp", lambda value: value != OWN_DEVICE),
    "UCX_NET_DEVICES": (
        "UCX",
        lambda value: _is_left_out(value, re.compile(f"all|{OWN_DEVICE}").match),
    ),
    "UCX_TLS": (
        "UCX",
        lambda value: (
            _is_left_out(value, re.compile("all$|ib$|rc|ud").match) and not value.startswith("^")
        ),
    ),
    "OMPI_MCA_pml": ("Open MPI", lambda value: _is_left_out(value, "ucx".__eq__)),
}


def leftovers(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The program that each one affects, and a warning."""
    for name, (program, turns_off) in _TURNS_OFF.items():
        if (value := variables.get(name, "").strip()) and turns_off(value):
            setting = f"{name}={printable(value, 80)}"
            yield program, f"{setting} keeps {program} off the device; unset it to use all rails"
