"""At build time: gives a drop-in library every symbol and version that programs may ask of it.

    exports.py SYMBOLS OUTPUT_PREFIX NM SYSTEM_LIBRARY HEADER SOURCE...

Those are the ones in the file SYMBOLS, which follows current rdma-core, and any further ones of the
system's library. Each function that the sources do not export becomes one that fails.
"""

import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path
from typing import Any


def stand_in(name: str, table: dict[str, Any], header: str) -> str:
    if name in table["variables"]:
        return f"EXPORTED long {name};"
    result = table["failure"]
    if re.search(table["returns_minus_one"], name):
        result = "-1"
    if re.search(table["returns_null"], name) or re.search(rf"\*\s*{name}\(", header):
        result = "0"
    return f"EXPORTED long {name}(void) {{ errno = EOPNOTSUPP; return {result}; }}"


def main(symbols: str, prefix: str, nm: str, library: str, header: str, *sources: str) -> None:
    table = tomllib.loads(Path(symbols).read_text())
    listing = subprocess.check_output([nm, "-D", "--defined-only", library], text=True)
    versions = {n: version for version, names in table["versions"].items() for n in names.split()}
    versions |= dict(re.findall(r" [^A] (\w+)@@(\S+)", listing))

    # Vendors' libraries need the private symbols to load, in the version of their own release. A
    # symbol with no version serves for any, so long as a version of that name exists.
    private = {name for name, version in versions.items() if "PRIVATE" in version}
    nodes: dict[str, list[str]] = defaultdict(list)
    for name in sorted(versions.keys() - private):
        nodes[versions[name]].append(f"{name};")
    if rule := table.get("private"):
        private |= set(rule["names"].split())
        for number in range(rule["first"], rule["last"] + 1):
            nodes[rule["version"].format(number)] = []
            private.add(rule["numbered"].format(number))

    code = "".join(Path(source).read_text() for source in sources)
    ours = set(re.findall(r"EXPORTED [^(;]*?(\w+)\(", code))
    declarations = Path(header).read_text()
    lines = ["#include <errno.h>", '#define EXPORTED __attribute__((visibility("default")))']
    lines += [stand_in(n, table, declarations) for n in sorted({*versions, *private} - ours)]
    script = [f"{version} {{ {' '.join(names)} }};" for version, names in nodes.items()]
    Path(f"{prefix}-unsupported.c").write_text("\n".join(lines) + "\n")
    Path(f"{prefix}-versions.map").write_text("\n".join(script) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
