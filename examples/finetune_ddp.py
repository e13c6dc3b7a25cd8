"""Fine-tune distilgpt2 with DistributedDataParallel. One word chooses the backend; the rest is any
training script. It needs torch and transformers.

On one machine, with two ranks:
    python finetune_ddp.py [--text FILE]
On two, with N as 0 and 1:
    torchrun --nnodes 2 --node-rank N --master-addr 10.0.0.1 --master-port 29500 finetune_ddp.py
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer


def train(args: argparse.Namespace) -> None:
    dist.init_process_group(args.backend)
    text = args.text.read_text("utf-8-sig") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) <= args.length:
        sys.exit(f"Error: the text has {len(tokens)} tokens, and needs more than {args.length}")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(AutoModelForCausalLM.from_pretrained(args.model).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    seconds = []
    for step in range(args.steps):
        began = time.perf_counter()
        batch = tokens[int(torch.randint(len(tokens) - args.length, ())) :][None, : args.length]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total / dist.get_world_size():.6f}", flush=True)
    if dist.get_rank() == 0:
        print(f"a step takes {statistics.median(seconds):.3f} s")
        if args.output:
            model.module.save_pretrained(args.output)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="the default is Python's own reference manual")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--length", type=int, default=64, help="tokens for each rank and step")
    parser.add_argument("--output", type=Path, help="a directory for the tuned model")
    parser.add_argument("--backend", default="aiotbrdma")
    args = parser.parse_args()
    if "RANK" in os.environ:
        train(args)
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    os.execv(sys.executable, [*torchrun, "--master-addr", "127.0.0.1", __file__, *sys.argv[1:]])


if __name__ == "__main__":
    main()
