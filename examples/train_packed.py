"""Trains a tiny Llama on packed, balanced batches. Stop it at any time and run it again: it goes on where it was.

pip install torch torchdata transformers
torchrun --nproc-per-node 2 examples/train_packed.py --checkpoint run.pt
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import loadmaster as lm

VOCABULARY = 64
SEQ_LEN = 128
BATCHES_PER_STEP = 2  # Gradient accumulation.
EPOCHS = 2


def make_dataset():
    """Samples that count upwards, with the long tail of lengths that real text has."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(3, 0.8, 96).astype(int).clip(2, SEQ_LEN)
    return [{"input_ids": (random.integers(VOCABULARY) + np.arange(length)) % VOCABULARY} for length in lengths]


def make_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))


def train(checkpoint, workers):
    """Yields the epoch, the step and its loss, after each step has been saved."""
    dataset = make_dataset()
    model = DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    # Every rank works out the same plan from the lengths, and keeps its own share. Nothing is communicated.
    lengths = [len(sample["input_ids"]) for sample in dataset]
    sampler = lm.PackedBatchSampler(lengths, SEQ_LEN, batches_per_step=BATCHES_PER_STEP)
    collator = lm.PackedCollator(model=model.module)  # It refuses a model that would mix the samples up.
    loader = StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=collator, num_workers=workers)

    # The loader's state, unlike the sampler's, leaves out the batches that workers have fetched ahead.
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    first_epoch, done = 0, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        first_epoch, done = saved["epoch"], saved["batches"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(first_epoch, EPOCHS):
        sampler.set_epoch(epoch)
        step_loss = torch.zeros(())
        for number, batch in enumerate(loader, start=done):
            # Batches differ in size, so each sums its tokens' losses and divides by the whole step's count.
            loss = model(**batch, num_items_in_batch=sampler.totals(number).loss_tokens).loss
            (loss * dist.get_world_size()).backward()  # DDP averages over the ranks, and we want the sum.
            step_loss += loss.detach()
            if (number + 1) % BATCHES_PER_STEP:
                continue

            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(step_loss)
            if dist.get_rank() == 0:  # The state is the same on every rank.
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**state, "epoch": epoch, "batches": number + 1}, draft := Path(f"{checkpoint}.tmp"))
                draft.replace(checkpoint)
            yield epoch, number // BATCHES_PER_STEP, step_loss.item()
            step_loss.zero_()
        done = 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other, if not by torchrun")
    options = parser.parse_args()
    dist.init_process_group("gloo", init_method=options.init_method)
    for epoch, step, loss in train(options.checkpoint, options.workers):
        if dist.get_rank() == 0:
            print(f"epoch {epoch}, step {step}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
