import contextlib
import hashlib
import json
import re
import runpy
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
from safetensors.numpy import save_file

import aiotbrdma as rdma
from aiotbrdma.testing import Cable, eventually

from support import expose
from support.native import need
from support.processes import ROOT, python, run_python
from support.streams import stand_in

EXAMPLES = ROOT / "examples"
PUSH_SAFETENSORS = EXAMPLES / "push_safetensors.py"
PUSH_WEIGHTS = EXAMPLES / "push_weights.py"


@pytest.fixture
def real_model():
    fetch = "hf_hub_download('distilbert/distilgpt2', 'model.safetensors')"
    result = run_python(
        "-c", f"from huggingface_hub import hf_hub_download; print({fetch})", seconds=250
    )
    if result.returncode:
        pytest.skip("needs huggingface_hub, and a way to the hub")
    return result.stdout.strip()


def sha256_of(path):
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_push_safetensors_runs_with_no_arguments():
    result = run_python(PUSH_SAFETENSORS)
    assert (result.returncode, result.stderr) == (0, "")
    assert "the hash is right" in result.stdout


def test_push_safetensors_delivers_the_very_file(tmp_path):
    tensors = {
        "wéight": np.arange(90_000.0),
        "empty": np.zeros((0, 2), np.int8),
        "scalar": np.array(True),
    }
    save_file(tensors, tmp_path / "a model.safetensors", metadata={"format": "np"})
    result = run_python(
        PUSH_SAFETENSORS, tmp_path / "a model.safetensors", "--output", tmp_path / "copy"
    )
    assert sha256_of(tmp_path / "copy") == sha256_of(tmp_path / "a model.safetensors")
    assert sha256_of(tmp_path / "copy") in result.stdout


def test_push_safetensors_delivers_every_shard(tmp_path):
    shards = {f"layer{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for tensor, shard in shards.items():
        save_file({tensor: np.random.default_rng().random(999)}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert (
        "received 2" in run_python(PUSH_SAFETENSORS, tmp_path, "--output", tmp_path / "copy").stdout
    )
    assert all(sha256_of(tmp_path / "copy" / s) == sha256_of(tmp_path / s) for s in shards.values())


@pytest.mark.parametrize("content", [None, b"", b"not a model", b"\x02" + bytes(7) + b"{}trailing"])
def test_push_safetensors_explains_a_bad_file(tmp_path, content):
    if content is not None:
        (tmp_path / "model.safetensors").write_bytes(content)
    result = run_python(PUSH_SAFETENSORS, tmp_path / "model.safetensors")
    assert result.returncode == 1
    assert result.stderr.startswith("Error: ")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_model_arrives_over_shm(real_model):
    assert sha256_of(real_model) in run_python(PUSH_SAFETENSORS, "distilbert/distilgpt2").stdout


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_model_arrives_over_four_rails(real_model, hosts):
    urls = hosts.join(400, 400, 400, 400)  # so that the links share the load, however busy the host
    with python(PUSH_SAFETENSORS, "--listen", *urls, namespace=hosts.hosts[1]) as receiver:
        sender = run_python(
            PUSH_SAFETENSORS, real_model, "--connect", *urls, namespace=hosts.hosts[0]
        )
        assert sha256_of(real_model) in receiver.stdout.read()
    assert sender.returncode == 0
    assert all(link.bytes_sent() > 50e6 for link in hosts.links)


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("beside_tcp", [False, True])
def test_a_real_model_arrives_over_harmed_streams(real_model, hosts, beside_tcp):
    """Streams 2 and 3 are the cable that is pulled. Alone, they have no IP address beside them."""
    tcp, vouch = (hosts.join(20), "") if beside_tcp else ([], "?peer_open=1")
    with stand_in(4, damage=1000, loss=2500, rate=50_000_000) as streams:
        listen = ["--listen", *tcp, *(stream.server_url for stream in streams)]
        connect = ["--connect", *tcp, *(stream.client_url + vouch for stream in streams)]
        for host in hosts.hosts:
            subprocess.run(["ip", "-n", host, "address", "flush", "dev", "lo"], check=True)
        with python(PUSH_SAFETENSORS, *listen, namespace=hosts.hosts[1]) as receiver:
            wait_until(lambda: beside_tcp or all(stream.counts().users for stream in streams))
            with python(PUSH_SAFETENSORS, real_model, *connect, namespace=hosts.hosts[0]) as sender:
                wait_until(lambda: streams[3].counts().frames > 1000)
                for stream in streams[2:]:
                    stream.plug(False)
                wait_until(lambda: not any(stream.counts().users for stream in streams[2:]))
                pulled_at = [stream.counts().frames for stream in streams[2:]]
                for stream in streams[2:]:
                    stream.plug(beside_tcp)
                assert sha256_of(real_model) in receiver.stdout.read()
                assert sender.wait() == 0
        carried = [s.counts().frames - at for s, at in zip(streams[2:], pulled_at, strict=True)]
        assert min(carried) > 1000 if beside_tcp else carried == [0, 0]
        # The model's 86,000 frames meet about 86 and 34, however the streams share them.
        assert sum(stream.counts().damaged for stream in streams) > 40
        assert sum(stream.counts().lost for stream in streams) > 5


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def test_the_kv_cache_arrives():
    result = run_python(EXAMPLES / "kv_cache.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert "all 2048 pages are in their places" in result.stdout


@pytest.mark.slow
def test_the_examples_own_tests_pass_as_a_user_would_run_them(tmp_path):
    for name in ("kv_cache.py", "test_kv_cache.py", "push_weights.py", "test_push_weights.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    result = run_python("-m", "pytest", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert "8 passed" in result.stdout


async def test_eventually_tells_its_own_timeout_from_the_conditions():
    def condition():
        raise TimeoutError("its own")

    with pytest.raises(TimeoutError, match="still false"):
        await eventually(lambda: False, timeout=0)
    with pytest.raises(TimeoutError, match="its own"):
        await eventually(condition)


def read_up_to(process, text):
    return next(line for line in process.stdout if text in line)


def test_push_weights_runs_with_no_arguments():
    result = run_python(PUSH_WEIGHTS)
    assert (result.returncode, result.stderr) == (0, "")
    assert len(re.findall(r"of step \d+\n", result.stdout)) == 6


@pytest.mark.slow
def test_every_generation_sees_one_version_though_either_side_restarts():
    def generates_beyond(worker, step):
        for line in worker.stdout:
            if line.startswith("generated"):
                [only] = line.partition("step")[2].split()
                if int(only) > step:
                    return True
        return False

    with contextlib.ExitStack() as stack:

        def start(*arguments):
            return stack.enter_context(python(PUSH_WEIGHTS, *arguments))

        trainer = start("--listen", "tcp://127.0.0.1:0")
        url = read_up_to(trainer, "listening").split()[-1]
        workers = [start("--connect", url) for _ in range(2)]
        assert all(generates_beyond(worker, 10) for worker in workers)
        workers[0].kill()
        workers[0] = start("--connect", url)
        assert generates_beyond(workers[0], 10)
        for first_step, ending in [(100_000, signal.SIGKILL), (200_000, signal.SIGINT)]:
            trainer.send_signal(ending)
            trainer.wait()
            trainer = start("--listen", url, "--first-step", first_step)
            assert all(generates_beyond(worker, first_step) for worker in workers)


@pytest.fixture
def parameter_server():
    pytest.importorskip("sklearn")
    return EXAMPLES / "parameter_server.py"


def final_accuracy(output):
    return float(re.search(r"test accuracy: (.*)%", output)[1])


@pytest.mark.slow
def test_the_parameter_server_resumes_from_its_checkpoint(parameter_server, tmp_path):
    run_python(parameter_server, "--steps", 300, "--checkpoint", tmp_path / "saved")
    result = run_python(parameter_server, "--steps", 600, "--checkpoint", tmp_path / "saved")
    assert (result.returncode, result.stderr) == (0, "")
    assert "resuming at step 300" in result.stdout
    assert final_accuracy(result.stdout) >= 95


@pytest.mark.slow
async def test_a_checkpoint_from_before_the_table_opens_whole(parameter_server, tmp_path):
    example = runpy.run_path(str(parameter_server))
    weights = np.random.default_rng(0).standard_normal(75 * 64, np.float32)
    np.savez(tmp_path / "old.npz", version=1, weights=weights, steps=np.array([600]))
    async with rdma.Endpoint() as ep:
        server = example["Server"](ep, asynchronous=False)
        await server.load(tmp_path / "old.npz")
    assert np.array_equal(server.weights, weights)
    assert list(server.steps) == [600]

    images, layers = example["IMAGES"], weights.reshape(75, 64)
    _, scores = example["forward"](server.weights, images, server.table[example["IDS"]])
    assert np.array_equal(scores, np.maximum(images @ layers[:65], 0) @ layers[65:].T)


async def test_each_row_is_read_and_changed_on_its_own_shard(parameter_server, pair):
    whole = np.arange(90, dtype=np.float32).reshape(9, 10)
    shards = [whole[number::3].copy() for number in range(3)]
    table = runpy.run_path(str(parameter_server))["ShardedTable"](
        [expose(pair, shard) for shard in shards]
    )
    ids = np.array([7, 0, 7, 3, 1])  # one repeats, and none is on the last shard
    changes = np.arange(50, dtype=np.float32).reshape(5, 10)
    await table.add(ids, changes)
    np.add.at(whole, ids, changes)
    assert all(np.array_equal(shard, whole[number::3]) for number, shard in enumerate(shards))
    assert np.array_equal(await table.read(ids), whole[ids])


@pytest.mark.slow
def test_the_table_outlives_a_lost_shard_in_its_checkpoint(parameter_server, tmp_path):
    """Rows that no image uses must come back from the shards as they were loaded."""
    example, path = runpy.run_path(str(parameter_server)), tmp_path / "saved.npz"
    table = np.random.default_rng(0).random((2048, 10), np.float32) / 100
    weights = np.zeros(75 * 64, np.float32)
    np.savez(path, version=2, weights=weights, steps=np.array([0]), table=table)
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            return stack.enter_context(python(parameter_server, *arguments, **options))

        shards = [start("--hold", "tcp://127.0.0.1:0") for _ in range(2)]
        named = [f"--shard={read_up_to(shard, 'holding').split()[-1]}" for shard in shards]
        options = ["--workers", 1, "--steps", 10**9, "--checkpoint", path]
        server = start(*named, *options, stderr=subprocess.PIPE)
        read_up_to(server, "step 600")
        shards[0].kill()
        assert "Error: " in (errors := server.stderr.read())
        assert "Traceback" not in errors
        assert server.wait() == 1
    with np.load(path) as saved:
        changed = np.flatnonzero((saved["table"] != table).any(axis=1))
    used = np.unique(example["IDS"][: example["TRAINING"]])
    assert set(changed) <= set(used)
    assert set(changed % 2) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("mode", [[], ["--asynchronous"]])
def test_training_outlives_a_worker_and_a_rail_and_takes_in_a_new_worker(parameter_server, mode):
    with contextlib.ExitStack() as stack:
        listen = ["--listen", "tcp://127.0.0.1:0", "--steps", 1800, *mode]
        server = stack.enter_context(python(parameter_server, *listen))
        url = read_up_to(server, "listening").split()[-1]
        cable = stack.enter_context(Cable(url))

        def start_worker():
            return stack.enter_context(python(parameter_server, "--connect", cable.url, url))

        workers = [start_worker() for _ in range(3)]
        read_up_to(server, "step")
        workers[0].kill()
        cable.cut()
        for worker in workers[1:]:
            worker.send_signal(signal.SIGSTOP)  # so that the training waits for the newcomer
        workers[0] = start_worker()
        read_up_to(server, "has joined")
        for worker in workers[1:]:
            worker.send_signal(signal.SIGCONT)
        assert final_accuracy(server.stdout.read()) >= 95
        assert (server.wait(), workers[0].wait()) == (0, 0)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_fine_tuning_gives_the_losses_that_gloo_does(real_model, hosts):
    pytest.importorskip("transformers")
    fetch = "import transformers as t; t.AutoTokenizer.from_pretrained('distilbert/distilgpt2')"
    assert run_python("-c", fetch).returncode == 0
    losses = []
    for backend in ("gloo", "aiotbrdma"):
        options = ["--steps", 3, "--length", 16, "--backend", backend]
        env = {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        result = run_python(
            EXAMPLES / "finetune_ddp.py", *options, env=env, namespace=hosts.hosts[0], seconds=190
        )
        losses.append([float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)])
        assert (result.returncode, len(losses[-1])) == (0, 3), result.stderr
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("queue_pairs", "doubled 4,000,000 bytes, and signed them 42"),
        ("rings", "1,000,000 writes of 64 bytes, verified"),
        ("mailbox_ping_pong", "500 rounds, every ball verified"),
    ],
)
@pytest.mark.slow
def test_a_verbs_example_runs(name, words):
    need("cc")
    result = run_python(EXAMPLES / f"{name}.py")
    assert result.returncode == 0, result.stderr
    assert words in result.stdout
