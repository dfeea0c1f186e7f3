"""Hugging Face's Trainer over warpring: torchrun --standalone --nproc-per-node 2 hf_trainer.py"""

import os
import tempfile

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import warpring.torch  # noqa: F401

folder = tempfile.TemporaryDirectory()

# Recipe
gpus = torch.cuda.device_count()
if not gpus:
    dist.init_process_group("warpring")
elif gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
arguments = TrainingArguments(folder.name, ddp_backend="warpring" if gpus else None, use_cpu=not gpus, max_steps=8)
# End of recipe

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2))
tokens = torch.randint(32, (32, 8))
before = model.eval()(tokens, labels=tokens).loss.item()
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
trainer.train()
trainer.evaluate()
tokens = tokens.to(model.device)
after, weights = model.eval()(tokens, labels=tokens).loss.item(), sum(each.sum().item() for each in model.parameters())
print(f"{dist.get_backend()} on {model.device.type}: loss {before} to {after}, weights {weights}\n", end="")
dist.destroy_process_group()
folder.cleanup()
