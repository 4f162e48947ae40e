"""Count the log-probabilities on which a sampler and a trainer disagree.

python examples/rollout.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--dtype bfloat16]
"""

import argparse
import contextlib

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import reprosum.torch as rt

PROMPT_LENGTHS, NEW_TOKENS = [3, 9, 6, 1], 12
TINY = LlamaConfig(
    vocab_size=500,
    hidden_size=96,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.2,
)


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def roll_out(model: PreTrainedModel, prompts: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Sample a token at a time, with a KV cache."""
    out = model.eval().generate(
        prompts,
        attention_mask=mask,
        do_sample=True,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logits = torch.stack(out.logits, 1)
    return out.sequences, log_probabilities(logits, out.sequences[:, -NEW_TOKENS:])


def score(model: PreTrainedModel, tokens: Tensor, mask: Tensor) -> Tensor:
    """Run whole sequences at once, with gradients, as a trainer does."""
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # padding on the left must not count
    logits = model(tokens, attention_mask=mask, position_ids=positions, use_cache=False).logits
    return log_probabilities(logits[:, -NEW_TOKENS - 1 : -1], tokens[:, -NEW_TOKENS:])


def count_differences(name: str | None, dtype: str) -> int:
    torch.manual_seed(0)
    if name is None:
        model = AutoModelForCausalLM.from_config(TINY, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    mask = (
        torch.arange(max(PROMPT_LENGTHS)).flip(0) < torch.tensor(PROMPT_LENGTHS)[:, None]
    ).long()
    tokens, sampled = roll_out(model, torch.randint(3, 500, mask.shape) * mask, mask)
    mask = torch.cat([mask, mask.new_ones(len(mask), NEW_TOKENS)], 1)
    # The trainer takes other batches than the sampler did.
    scored = [score(model, *part) for part in zip(tokens.split(3), mask.split(3), strict=True)]
    return int((torch.cat(scored) != sampled).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or folder; by default a tiny random Llama")
    parser.add_argument("--dtype", default="float32")
    options, total = parser.parse_args(), len(PROMPT_LENGTHS) * NEW_TOKENS
    for label, block in ("torch", contextlib.nullcontext), ("reprosum", rt.reproducible):
        with block():
            count = count_differences(options.model, options.dtype)
        print(f"{label}: {count} of {total} log-probabilities differ")


if __name__ == "__main__":
    main()
