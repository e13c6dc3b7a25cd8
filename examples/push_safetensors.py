"""Push a .safetensors model, whole or sharded, to another process by one write, and check it.

On one machine:
    python push_safetensors.py                        # a made-up model, over shared memory
    python push_safetensors.py distilbert/distilgpt2  # a file, a folder, or a name on the hub

On two:
    receiver:  python push_safetensors.py --listen
    sender:    python push_safetensors.py MODEL --connect HOST
"""

import argparse
import asyncio
import hashlib
import json
import mmap
import os
import re
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aiofiles
import numpy as np

import aiotbrdma as rdma

MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format


def tensor_spans(shard: str, header: bytes) -> dict[str, slice]:
    """Where each tensor lies in the data that follows the header, in the file's order."""
    try:
        entries = json.loads(header[8:])
        entries.pop("__metadata__", None)
        spans = sorted((*map(int, entry["data_offsets"]), name) for name, entry in entries.items())
        has_gaps = [start for start, _, _ in spans] != [0, *(end for _, end, _ in spans)][:-1]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{shard} is no .safetensors file: its header is unreadable") from None
    if has_gaps:
        raise ValueError(f"{shard} is no .safetensors file: its tensors leave gaps")
    return {f"{shard}/{name}": slice(start, end) for start, end, name in spans}


def digest_of(headers: dict[str, bytes], tensors: Mapping[str, Any]) -> str:
    """That of the files, one after the other."""
    digest = hashlib.sha256()
    for shard, header in headers.items():
        for part in (header, *(tensors[name] for name in tensor_spans(shard, header))):
            digest.update(part)
    return digest.hexdigest()


async def receive(urls: list[str], output: Path | None) -> None:
    async with rdma.Endpoint() as ep, ep.listen(*urls) as listener:
        conn = await listener.accept()
        shards = [Path(shard).name for shard in json.loads(await conn.recv())]
        headers = {shard: bytes(await conn.recv(MAX_HEADER_BYTES)) for shard in shards}
        spans = [tensor_spans(shard, header) for shard, header in headers.items()]
        tensors = {
            n: np.ones(s.stop - s.start, np.uint8) for some in spans for n, s in some.items()
        }
        ep.register_dict(tensors, "model", access="w", peer=conn)

        # A message arrives only after all earlier writes, so the tensors are whole by now.
        expected = await conn.recv()
        if (digest := digest_of(headers, tensors)).encode() != expected:
            await conn.send(digest.encode())
            raise ValueError("the hash is wrong; did a file change while it was sent?")
        if output:
            await save(output, headers, tensors)
        await conn.send(digest.encode())  # only now, since the sender takes it for success
        print(f"received {len(tensors)} tensors, sha256 {digest}")


async def save(output: Path, headers: dict[str, bytes], tensors: Mapping[str, Any]) -> None:
    for shard, header in headers.items():
        path = output if len(headers) == 1 else output / shard
        path.parent.mkdir(exist_ok=True)
        async with aiofiles.open(path, "wb") as file:
            await file.writelines([header, *(tensors[n].data for n in tensor_spans(shard, header))])


async def push(paths: list[Path], urls: list[str]) -> None:
    headers, tensors = dict[str, bytes](), dict[str, memoryview]()
    for path in paths:
        with path.open("rb") as file:
            whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        end = 8 + min(int.from_bytes(whole[:8], "little"), MAX_HEADER_BYTES)
        headers[path.name], data = bytes(whole[:end]), whole[end:]
        spans = tensor_spans(path.name, headers[path.name])
        if len(data) != max((span.stop for span in spans.values()), default=0):
            raise ValueError(f"{path} is not as long as its header says; download it again")
        tensors |= {name: data[span] for name, span in spans.items()}
    digest, nbytes = digest_of(headers, tensors), sum(map(len, tensors.values()))

    async with rdma.Endpoint() as ep, ep.connect(*urls, timeout=60) as conn:
        for message in (json.dumps(list(headers)).encode(), *headers.values()):
            await conn.send(message)
        model = await conn.region_dict("model", timeout=None)
        began = time.perf_counter()
        await model.write(tensors)
        seconds = time.perf_counter() - began
        print(
            f"pushed {nbytes / 1e6:.1f} MB in {seconds:.3f} s, {nbytes * 8e-9 / seconds:.2f} Gbit/s"
        )
        for rail in conn.rails:
            print(f"  {rail.url}: {rail.state}, {rail.bytes_sent / 1e6:.1f} MB")

        await conn.send(digest.encode())
        if await conn.recv() != digest.encode():
            raise ValueError("the receiver's hash is wrong; did a file change while it was sent?")
        print(f"the hash is right: sha256 {digest}")


async def push_to_own_receiver(paths: list[Path], urls: list[str], output: Path | None) -> None:
    saving = ["--output", str(output)] if output else []
    receiver = await asyncio.create_subprocess_exec(
        sys.executable, __file__, *saving, "--listen", *urls
    )
    try:
        await push(paths, urls)
        if await receiver.wait():
            raise OSError("the receiver failed")
    finally:
        if receiver.returncode is None:
            receiver.kill()
            await receiver.wait()


def make_up_model(path: Path) -> Path:
    layers = np.random.default_rng(0).standard_normal((16, 1024, 1024), np.float32)
    size = layers[0].nbytes
    entries = {
        f"layer.{n}": {
            "dtype": "F32",
            "shape": [1024, 1024],
            "data_offsets": [n * size, (n + 1) * size],
        }
        for n in range(len(layers))
    }
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + layers.tobytes())
    return path


def find_shards(name: str) -> list[Path]:
    path = Path(name).expanduser()
    is_on_hub = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) and path.suffix != ".safetensors"
    if is_on_hub and not path.exists():
        try:
            from huggingface_hub import snapshot_download

            path = Path(snapshot_download(name, allow_patterns="model*.safetensors*"))
        except Exception as error:
            raise OSError(f"no file {name}, and huggingface_hub cannot fetch it: {error}") from None
    index = path if path.suffix == ".json" else path / "model.safetensors.index.json"
    if path.is_dir() and (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    if not index.exists() and not path.is_dir():
        return [path]
    shards = json.loads(index.read_bytes()).get("weight_map", {}).values()
    return [index.with_name(shard) for shard in sorted(set(shards))]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "model", nargs="?", help="a .safetensors file, a folder, or a name on the hub"
    )
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="*", metavar="URL", help="receive, on all rails or these")
    role.add_argument(
        "--connect", nargs="+", metavar="URL", help="push to this host, or over these rails"
    )
    role.add_argument(
        "--rails", nargs="+", metavar="URL", help="run both ends here, on these rails"
    )
    parser.add_argument(
        "--output", type=Path, help="the file, or for shards the folder, to save in"
    )
    args = parser.parse_args()
    if args.listen is not None:
        rdma.run(receive(args.listen, args.output))
        return
    with tempfile.TemporaryDirectory() as scratch:
        paths = find_shards(args.model) if args.model else [make_up_model(Path(scratch, "model"))]
        if args.connect:
            rdma.run(push(paths, args.connect))
        else:
            rails = args.rails or [f"shm://weights-{os.getpid()}"]
            rdma.run(push_to_own_receiver(paths, rails, args.output))


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
