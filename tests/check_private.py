"""For `make lint`: no package may touch a private name that only another package defines."""

import ast
import collections
import sys
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "aiotbrdma"
# The parts of public classes, which are hidden from programs and not from the layers above.
PARTS = {"_inner", "_messenger", "_peer", "_registry", "_server", "_table", "_team", "_thread"}


def is_private(name):
    is_of_named_tuples = name in ("_asdict", "_fields", "_replace")
    return name.startswith("_") and not name.endswith("__") and not is_of_named_tuples


def names_in(tree):
    """Yields each name with its line, and whether it is defined there."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name, node.lineno, True
            case ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name, node.lineno, True
            case ast.Attribute(value=ast.Name(id="c10d")):  # torch's own
                pass
            case ast.Attribute(value=owner, attr=name):
                is_own = isinstance(owner, ast.Name) and owner.id in ("self", "cls")
                yield name, node.lineno, is_own and isinstance(node.ctx, ast.Store)
            case ast.ImportFrom(module=module, names=aliases):
                folder = SOURCE.parent.joinpath(*module.split("."))
                for alias in aliases:
                    if not (folder / f"{alias.name}.py").exists():  # the layers govern modules
                        yield alias.name, node.lineno, False


def trespasses():
    owners, uses = collections.defaultdict(set), []
    for path in sorted(SOURCE.rglob("*.py")):
        package = path.relative_to(SOURCE).parts[0]
        for name, line, is_defined in names_in(ast.parse(path.read_text())):
            if is_private(name) and is_defined:
                owners[name].add(package)
            elif is_private(name) and name not in PARTS:
                uses.append((f"{path}:{line}", package, name))
    for place, package, name in uses:
        if owners[name] and package not in owners[name]:
            yield f"{place}: {name} is private to {' and '.join(sorted(owners[name]))}"


if __name__ == "__main__":
    sys.exit("\n".join(trespasses()) or 0)
