"""Push a .safetensors model to another process by one-sided writes, and check its hash.

On one machine:
    python push_weights.py                          # a made-up model, over shared memory
    python push_weights.py distilbert/distilgpt2    # a file, or a name on the Hugging Face hub

On two:
    receiver:  python push_weights.py --listen tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
    sender:    python push_weights.py MODEL --connect tcp://10.0.0.1:7471 tcp://10.0.1.1:7471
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
from pathlib import Path

import aiofiles
import numpy as np

import aiotbrdma as rdma

MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format


def tensor_spans(header: bytes) -> list[tuple[int, int]]:
    """Where each tensor lies in the data that follows the header, in the file's order."""
    try:
        entries = json.loads(header[8:])
        entries.pop("__metadata__", None)
        spans = sorted(
            (int(e["data_offsets"][0]), int(e["data_offsets"][1])) for e in entries.values()
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError("this is not a .safetensors model: its header is unreadable") from None
    if [start for start, _ in spans] != [0, *(end for _, end in spans)][: len(spans)]:
        raise ValueError("this is not a .safetensors model: its tensors leave gaps")
    return spans


async def receive(urls: list[str], output: Path | None) -> None:
    async with rdma.Endpoint() as ep:
        conn = await (await ep.listen(*urls)).accept()
        header = bytes(await conn.recv(MAX_HEADER_BYTES))
        tensors = [ep.empty(end - start, np.uint8) for start, end in tensor_spans(header)]
        for tensor in tensors:
            tensor[::4096] = 0  # takes the page faults before the clock starts
        for tensor in tensors:
            conn.send(ep.register(tensor, access="w", peer=conn).token)

        # A message arrives only after all earlier writes, so the tensors are whole by now.
        expected = await conn.recv()
        digest = hashlib.sha256(header)
        for tensor in tensors:
            digest.update(tensor.data)
        await conn.send(digest.digest())
        if digest.digest() != expected:
            raise ValueError("the hash is wrong; did the file change while it was sent?")
        print(f"received {len(tensors)} tensors, sha256 {digest.hexdigest()}")
    if output:
        async with aiofiles.open(output, "wb") as file:
            await file.writelines([header, *(tensor.data for tensor in tensors)])


async def push(path: Path, urls: list[str]) -> None:
    with path.open("rb") as file:
        model = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    header = bytes(model[: 8 + min(int.from_bytes(model[:8], "little"), MAX_HEADER_BYTES)])
    data, spans = model[len(header) :], tensor_spans(header)
    if len(data) != (spans[-1][1] if spans else 0):
        raise ValueError(f"{path} is not as long as its header says; download it again")
    digest = hashlib.sha256(model).digest()

    async with rdma.Endpoint() as ep:
        conn = await ep.connect(*urls, timeout=60)
        await conn.send(header)
        remotes = [conn.attach(bytes(await conn.recv())) for _ in spans]
        began = time.perf_counter()
        for remote, (start, end) in zip(remotes, spans, strict=True):
            remote.write(data[start:end])
        await conn.flush()
        seconds = time.perf_counter() - began

        await conn.send(digest)
        if await conn.recv() != digest:
            raise ValueError("the receiver's hash is wrong; did the file change while it was sent?")
        gigabits = len(data) * 8 / 1e9
        print(
            f"pushed {len(data) / 1e6:.1f} MB in {seconds:.3f} s, {gigabits / seconds:.2f} Gbit/s"
        )
        total = sum(rail.bytes_sent for rail in conn.rails)
        for rail in conn.rails:
            print(f"  {rail.url}: {rail.state}, {rail.bytes_sent / total:.1%}")
        print(f"the hash is right: sha256 {digest.hex()}")


async def push_to_own_receiver(path: Path, urls: list[str], output: Path | None) -> None:
    saving = ["--output", str(output)] if output else []
    receiver = await asyncio.create_subprocess_exec(
        sys.executable, __file__, *saving, "--listen", *urls
    )
    try:
        await push(path, urls)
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


def find_model(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path / "model.safetensors"
    if (
        path.exists()
        or path.suffix == ".safetensors"
        or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)
    ):
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise OSError(
            f"no file {name}; to fetch it from the hub: pip install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(name, "model.safetensors"))
    except Exception as error:
        raise OSError(f"no file {name}, and the hub did not deliver it: {error}") from None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", help="a .safetensors file, or a name on the hub")
    role = parser.add_mutually_exclusive_group()
    role.add_argument("--listen", nargs="+", metavar="URL", help="receive on these rails")
    role.add_argument("--connect", nargs="+", metavar="URL", help="push over these rails")
    role.add_argument(
        "--rails", nargs="+", metavar="URL", help="run both ends here, on these rails"
    )
    parser.add_argument("--output", type=Path, help="where the receiver saves the model")
    args = parser.parse_args()
    if args.listen:
        rdma.run(receive(args.listen, args.output))
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = find_model(args.model) if args.model else make_up_model(Path(scratch, "model"))
        if args.connect:
            rdma.run(push(path, args.connect))
        else:
            rails = args.rails or [f"shm://weights-{os.getpid()}"]
            rdma.run(push_to_own_receiver(path, rails, args.output))


if __name__ == "__main__":
    try:
        main()
    except (rdma.RdmaError, OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
