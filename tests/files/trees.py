"""Making and reading the trees that the tests copy."""

from aiotbrdma.files._manifest import Group

FILE, FOLDER, LINK = 0o100644, 0o040755, 0o120000


def put(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def contents(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def group(directory, name, mode=FILE, size=None, link=""):
    """One entry, as a peer sends it. A file has one byte, unless the size is given."""
    if size is None:
        size = 1 if mode == FILE else 0
    return Group(directory, [name], [mode], [0], [size], [size], link).fields()
