"""Train a small Llama to one hash under any parallel layout.

python examples/layouts.py plain
torchrun --nproc-per-node 3 examples/layouts.py ddp        # or fsdp
torchrun --nproc-per-node 2 examples/layouts.py tp         # or sp, with sequence parallelism
torchrun --nproc-per-node 4 examples/layouts.py fsdp+tp
"""

import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import reprosum.torch as rt

BATCH, LENGTH, VOCABULARY = 6, 8, 131


def llama(width=32, layers=2, vocabulary=VOCABULARY, dropout=0.1):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width + 2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        attention_dropout=dropout,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def tensor_parallel(model, mesh, shards_sequences):
    whole = {"output_layouts": Replicate()}
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(**whole),
    }
    for name in "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj":
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in "mlp.gate_proj", "mlp.up_proj":
        plan[f"model.layers.*.{name}"] = ColwiseParallel()
    for name in "self_attn.o_proj", "mlp.down_proj":
        plan[f"model.layers.*.{name}"] = RowwiseParallel()
    if shards_sequences:  # from the last layer's output to the head
        plan["model.norm"] = SequenceParallel()
        model.model.norm.register_forward_pre_hook(lambda _, x: by_position(x[0], mesh))
    parallelize_module(model, mesh, plan)


def by_position(x, mesh):
    replicated = dist.tensor.DTensor.from_local(x, mesh, [Replicate()])
    return replicated.redistribute(placements=[Shard(1)])


def laid_out(model, layout):
    """Return the model, and this rank's place among those that share out the samples."""
    if layout == "plain":
        return model, 0, 1
    ranks = dist.get_world_size()
    degree = {"tp": ranks, "sp": ranks, "fsdp+tp": 2}.get(layout, 1)
    mesh = init_device_mesh("cpu", (ranks // degree, degree), mesh_dim_names=("data", "tensor"))
    if degree > 1:
        tensor_parallel(model, mesh["tensor"], layout == "sp")
    if layout.startswith("fsdp"):
        for module in *model.model.layers, model:
            fully_shard(module, mesh=mesh["data"])
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return model, mesh.get_local_rank("data"), ranks // degree


def losses(model, tokens):
    logits = model(tokens[:, :-1]).logits
    return nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")


def train(model, optimiser, texts, steps, rank, ranks, part_size=BATCH):
    for step in steps:
        own = torch.arange(step * BATCH, (step + 1) * BATCH)[rank::ranks]
        with rt.global_batch(model) as batch:
            for ids in own.split(part_size):
                with rt.samples(ids, step=step):
                    batch.backward(losses(model, texts[ids]))
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()


def main(layout):
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with rt.reproducible():
        torch.manual_seed(0)
        texts = torch.randint(VOCABULARY, (3 * BATCH, LENGTH + 1))
        model, rank, ranks = laid_out(llama(), layout)
        train(model, torch.optim.AdamW(model.parameters(), 0.01), texts, range(3), rank, ranks)
    weights = rt.fingerprint(model)  # every rank takes part
    if os.getenv("RANK", "0") == "0":
        print(f"weights {weights}")
    if dist.is_initialized():
        dist.barrier()  # gloo aborts if Python exits while its threads still hold a tensor
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
