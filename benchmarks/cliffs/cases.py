"""Cases that have a target of their own: small updates of a large table, and language models."""

import contextlib
import multiprocessing
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import reprosum as rs
import reprosum.torch as rt
from benchmarks.cliffs.rows import Row, print_table, race
from benchmarks.harness import Call, peak_bytes
from tests import models

_NEW_TOKENS = 24


def update(form: Callable[..., Call], rows: int) -> Call:
    return form(torch.ones(rows, 64), torch.randint(rows, (256,)), torch.randn(256, 64))


def _scatter_reduce(reduce: str) -> Callable[..., Call]:
    return lambda table, index, terms: partial(
        table.scatter_reduce_, 0, index[:, None].expand(terms.shape), terms, reduce
    )


UPDATES: dict[str, Callable[..., Call]] = {
    "index_put_": lambda table, index, terms: partial(table.index_put_, (index,), terms, True),
    "scatter_reduce_ sum": _scatter_reduce("sum"),
    "scatter_reduce_ mean": _scatter_reduce("mean"),
    "scatter_reduce_ amax": _scatter_reduce("amax"),
    "index_copy_": lambda table, index, terms: partial(table.index_copy_, 0, index // 8192, terms),
    "add_ of a sparse gradient": lambda table, index, terms: partial(
        table.add_,
        torch.sparse_coo_tensor(index[None], terms, table.shape, check_invariants=True),
        alpha=-0.1,
    ),
}


def _bags() -> Call:
    table, bags = torch.randn(10**5, 64), torch.randint(10**5, (512, 40))
    return partial(functional.embedding_bag, bags, table)


def _clipping() -> Call:
    model, loss = models.bert(2, 16, width=256, layers=4)
    loss().backward()
    return partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1e9)


def _attention(length: int) -> Call:
    *given, upstream = (torch.randn(1, 8, length, 64, requires_grad=True) for _ in range(4))
    attend = partial(functional.scaled_dot_product_attention, *given, is_causal=True)
    return lambda: torch.autograd.grad(attend(), given, upstream.detach())


def _decoding(family: str, dtype: torch.dtype, **sizes: Any) -> Call:
    """The weights are random, but the shapes are the published model's."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **sizes)
    model, prompt = AutoModelForCausalLM.from_config(config, dtype=dtype), torch.arange(8)[None]
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    mask = torch.ones_like(prompt)
    return partial(model.eval().generate, prompt, attention_mask=mask, pad_token_id=0, **lengths)


_SMOL = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
CASES: dict[str, tuple[Callable[[], Call], float]] = {
    **{
        f"{name}, 256 rows into 1e{power} x 64": (partial(update, form, 10**power), 10)
        for name, form in UPDATES.items()
        for power in (5, 6)
    },
    "topk(5) of 50,000": (lambda: partial(torch.randn(50_000).topk, 5), 2),
    "topk(5) of 64 x 50,000": (lambda: partial(torch.randn(64, 50_000).topk, 5), 2),
    "cdist of 1000 x 1000 x 128": (lambda: partial(torch.cdist, *torch.randn(2, 1000, 128)), 20),
    "cumprod of 1000 x 1000": (lambda: partial((1 + torch.randn(1000, 1000) / 99).cumprod, 1), 5),
    "embedding_bag, 512 bags of 40 from 1e5 x 64": (_bags, 3),
    "clip_grad_norm_ of a BERT, 4 layers, 256 wide": (_clipping, 2),
    "causal attention, 8 heads of 2,048, with gradients": (partial(_attention, 2048), 3.5),
    "causal attention, 8 heads of 8,192, with gradients": (partial(_attention, 8192), 3.5),
    "24 tokens from distilgpt2": (partial(_decoding, "gpt2", torch.float32, n_layer=6), 1.5),
    "24 tokens from SmolLM2-135M in bfloat16": (
        partial(_decoding, "llama", torch.bfloat16, **_SMOL),
        2,
    ),
}
_MOST_MEGABYTES = {2048: 150, 8192: 600}


def _attention_memory(length: int, in_mode: bool) -> float:
    """Return how far attention raises the peak, in MB, once narrow heads have loaded the code."""
    torch.set_num_threads(2)
    rs.set_num_threads(2)
    with rt.reproducible() if in_mode else contextlib.nullcontext():
        _attention(128)()
        call, before = _attention(length), peak_bytes()
        call()
    return (peak_bytes() - before) / 1e6


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _row(name: str) -> Row:
    build, target = CASES[name]
    call = build()
    return Row(name, *race(call, call, 0.2), target)


def run(pattern: str) -> None:
    rows = [_row(name) for name in CASES if re.search(pattern, f"case {name}")]
    print_table(("Case", "reprosum", "torch", "Ratio", "Target"), rows)
    for length, most in _MOST_MEGABYTES.items():
        if re.search(pattern, f"case {(name := f'peak memory of that attention at {length:,}')}"):
            ours, theirs = (
                _in_new_process(_attention_memory, length, in_mode) for in_mode in (True, False)
            )
            verdict = f"{most} MB{' MISSED' * (ours > most)}"
            print(f"| {name} | {ours:.0f} MB | {theirs:.0f} MB | {ours / theirs:.2f} | {verdict} |")
