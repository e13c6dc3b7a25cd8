"""Generate text with a model whose layers are split over the ranks (tensor parallelism). It needs
torch, transformers and accelerate.

On one machine:
    python generate_tp.py [--ranks 2] [--prompt TEXT]
On two, with N as 0 and 1:
    torchrun --nnodes 2 --node-rank N --master-addr 10.0.0.1 --master-port 29500 generate_tp.py
"""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.distributed.configuration_utils import DistributedConfig


def load(name: str, ranks: int) -> Any:
    config = AutoConfig.from_pretrained(name)
    if not config.base_model_tp_plan:
        sys.exit(f"Error: transformers has no plan for splitting {name}; try a Llama or a Qwen")
    # A head cannot be split, so where the heads do not divide, each rank does all the attention.
    if config.num_key_value_heads % ranks:
        plan = config.base_model_tp_plan.items()
        config.base_model_tp_plan = {layer: style for layer, style in plan if ".mlp." in layer}
    options = {"distributed_config": DistributedConfig(tp_size=ranks)} if ranks > 1 else {}
    return AutoModelForCausalLM.from_pretrained(name, config=config, dtype=torch.float32, **options)


def generate(args: argparse.Namespace) -> None:
    dist.init_process_group(args.backend)
    model = load(args.model, dist.get_world_size())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt, return_tensors="pt")
    model.generate(**prompt, max_new_tokens=2, do_sample=False)  # to warm up
    began = time.perf_counter()
    (tokens,) = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)
    rate = (len(tokens) - prompt.input_ids.shape[1]) / (time.perf_counter() - began)
    if dist.get_rank() == 0:
        print(tokenizer.decode(tokens))
        print(f"{rate:.2f} tokens a second")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="The history of the telegraph begins")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--ranks", type=int, default=2, help="on this machine, without torchrun")
    parser.add_argument("--backend", default="aiotbrdma")
    args = parser.parse_args()
    if "RANK" in os.environ:
        generate(args)
        return
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(args.ranks)]
    os.execv(sys.executable, [*torchrun, "--master-addr", "127.0.0.1", __file__, *sys.argv[1:]])


if __name__ == "__main__":
    main()
