"""The variables that a command gets under `aiotbrdma run`."""

import logging
import os
import re
from pathlib import Path

from aiotbrdma import _settings
from aiotbrdma._engine.native import BUILT
from aiotbrdma._run.leftovers import leftovers

LIBRARIES = BUILT / "libibverbs"
# Preloading is what wins over a library that a program bundles, or names by its RPATH.
_PRELOADED = (
    *("libibverbs.so.1", "librdmacm.so.1", "libibverbs.so", "librdmacm.so"),
    "libdevice-files.so",
)

# Each yields to a value that the user has set. docs/verbs-programs.md gives the reasons.
_DEFAULTS = {
    "NCCL_NET": "IB",
    "NCCL_GDR_FLUSH_DISABLE": "1",
    "NCCL_NET_GDR_LEVEL": "LOC",
    "NCCL_PROTO": "^LL128",
    "OMPI_MCA_pml": "^cm",
    "OMPI_MCA_osc": "^pt2pt",
    "OMPI_MCA_pml_ucx_devices": "any",
    "UCX_TLS": "^tcp",
    "UCX_ZCOPY_THRESH": "16k",
    "UCX_IB_GID_INDEX": "0",
    "UCX_IB_ROCE_REACHABILITY_MODE": "all",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}


def prepare(scratch: Path, launcher: str) -> dict[str, str]:
    """Returns the whole environment. What that refers to is put into the directory."""
    libraries = LIBRARIES
    # The loader splits its lists at these, and has no way to quote them.
    if re.search(r"[\s:;]", str(libraries)):
        (libraries := scratch / "lib").symlink_to(LIBRARIES)
    preloaded = [str(libraries / name) for name in _PRELOADED if (libraries / name).exists()]
    given = dict(os.environ)
    defaults = {name: value for name, value in _DEFAULTS.items() if not given.get(name)}
    if given.get("UCX_NET_DEVICES"):  # which may name only interfaces
        defaults.pop("UCX_TLS", None)
    for program, warning in leftovers(given):
        logging.getLogger("aiotbrdma").warning(warning)
        if program == "NCCL":  # it would fail, with no other network to choose
            defaults.pop("NCCL_NET", None)
    return {
        **given,
        **defaults,
        "LD_LIBRARY_PATH": _joined(str(libraries), given.get("LD_LIBRARY_PATH")),
        "LD_PRELOAD": _joined(given.get("LD_PRELOAD"), *preloaded),
        # AddressSanitizer would refuse to start behind a preloaded library.
        "ASAN_OPTIONS": _joined("verify_asan_link_order=0", given.get("ASAN_OPTIONS")),
        _settings.LAUNCHER: launcher,
        _settings.DEVICE_FILES: str(scratch),
    }


def _joined(*parts: str | None) -> str:
    return ":".join(filter(None, parts))
