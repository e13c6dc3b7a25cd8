"""Hugging Face's cache of models. It keeps each file once under blobs/, and links to it from the
snapshot of each revision."""

import errno
import os
import re
from pathlib import Path

from aiotbrdma.files._paths import Header, Selection

_REPOSITORY = re.compile(r"(?P<name>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", re.ASCII)


def cache() -> Path:
    general = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{general}/huggingface"
    chosen = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(chosen or f"{home}/hub")).expanduser().absolute()


def snapshot_of(text: str) -> Path | None:
    """None if the text is no repository's name. A path that exists never is."""
    if os.path.lexists(text) or not (match := _REPOSITORY.fullmatch(text)):
        return None
    folder = cache() / f"models--{match['name'].replace('/', '--')}"
    revision = match["revision"] or "main"
    if (reference := folder / "refs" / revision).is_file():
        revision = reference.read_text().strip()
    if (snapshot := folder / "snapshots" / revision).is_dir() and "/" not in revision:
        return snapshot
    if "/" not in match["name"] or os.path.isdir(text.partition("/")[0]):
        return None
    download = f"hf download {text.replace('@', ' --revision ')}"
    cause = f"No such file or directory, nor such a model in {cache()}; for that, run `{download}`"
    raise FileNotFoundError(errno.ENOENT, cause, text)


def for_cache(snapshot: Path) -> Selection:
    """The repository's folder, without what only other revisions need."""
    folder = snapshot.parent.parent
    links = (path for path in snapshot.rglob("*") if path.is_symlink())
    used = {os.path.normpath(link.parent / link.readlink()) for link in links}
    skipped = [path for path in folder.glob("snapshots/*") if path != snapshot]
    skipped += [path for path in folder.glob("blobs/*") if str(path) not in used]
    skipped += [
        path
        for path in folder.glob("refs/**/*")
        if path.is_file() and path.read_text().strip() != snapshot.name
    ]
    names = frozenset(str(path.relative_to(folder)) for path in skipped)
    return Selection(Header(folder.name, True), {"": str(folder)}, [], skipped=names)


def for_folder(snapshot: Path) -> Selection:
    """Its files, as a plain folder with the model's name."""
    name = snapshot.parent.parent.name.rpartition("--")[2]
    return Selection(Header(name, True), {"": str(snapshot)}, [])
