"""It knows nothing of aiotbrdma. Usage: trainer_script.py DIRECTORY [CHECKPOINT]"""

import json
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=100, n_embd=256, n_layer=2, n_head=4))
tokens = (torch.arange(16) + torch.randint(100, (96, 1))) % 100
trainer = Trainer(
    model,
    TrainingArguments(
        sys.argv[1],
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        max_steps=12,
        logging_steps=1,
        save_steps=8,
        disable_tqdm=True,
        report_to=[],
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
)
trainer.train(*sys.argv[2:])
print(json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
