"""At build time: gives our libibverbs the symbols and versions of the system's.

    exports.py NM SYSTEM_LIBRARY VERBS_HEADER OUTPUT_DIRECTORY SOURCE...

Vendors' libraries, which programs link, need even its private symbols to load. Each function that
the sources do not export becomes one that fails with EOPNOTSUPP.
"""

import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

# A positive errno from these would be taken for a length, a rate or a descriptor.
_MINUS_ONE = re.compile(r"sysfs_file|rate_to_|_fd$")
_PRIVATE_POINTERS = ("_verbs_init_and_alloc_context", "verbs_open_device")


def stand_in(name: str, kind: str, header: str) -> str:
    if kind != "T":
        return f"EXPORTED long {name};"
    result = "-1" if _MINUS_ONE.search(name) else "EOPNOTSUPP"
    # NULL, or for a rate the one that means the fastest.
    if name in _PRIVATE_POINTERS or re.search(
        rf"(\*|enum \w+)\s*(__attribute_const\s*)?{name}\(", header
    ):
        result = "0"
    if re.search(rf"const char \*{name}\(", header):
        result = '(long)"unknown"'
    return f"EXPORTED long {name}(void) {{ errno = EOPNOTSUPP; return {result}; }}"


def main(nm: str, library: str, header: str, output: str, *sources: str) -> None:
    listing = subprocess.check_output([nm, "-D", "--defined-only", library], text=True)
    ours = set(
        re.findall(r"EXPORTED [^(;]*?(\w+)\(", "".join(Path(s).read_text() for s in sources))
    )
    declarations = Path(header).read_text()
    lines = ["#include <errno.h>", '#define EXPORTED __attribute__((visibility("default")))']
    versions = defaultdict(list)
    for kind, name, version in re.findall(r" ([^A]) (\w+)@@(\S+)", listing):
        versions[version].append(name)
        if name not in ours:
            lines.append(stand_in(name, kind, declarations))
    if not versions:
        sys.exit(f"{nm} shows no versions in {library}; binutils 2.35 or newer is needed")
    script = [
        f"{version} {{ global: {'; '.join(names)}; local: *; }};"
        for version, names in versions.items()
    ]
    Path(output, "unsupported.c").write_text("\n".join(lines) + "\n")
    Path(output, "versions.map").write_text("\n".join(script) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
