"""What a refusal tells its reader to do."""

import re

# The first pattern that is found in a refusal gives its advice. Each way keeps the guarantee.
_WAYS = {
    "reprosum.torch.all_reduce": "",
    "set_flush_denormal.* threads": "They keep it for good, so run the program without that call.",
    "set_flush_denormal": "Call torch.set_flush_denormal(False) first.",
    "DataParallel": "Start a process for each GPU, with DistributedDataParallel or global_batch.",
    "quanti[sz]ed": "Use a model of floats, with fake quantisation if you wish.",
    "for complex numbers": "Work on the real and imaginary parts, which torch.view_as_real gives.",
    "16-bit": "Convert the input with .float() first.",
    r"sparse|layout|CSR": "Use a plain matrix in COO or CSR, or convert it with .to_dense() first.",
    "linalg_eig": "For a symmetric matrix, use torch.linalg.eigh or eigvalsh.",
    "linalg_ldl": "Use torch.linalg.solve, or torch.linalg.cholesky for a positive matrix.",
    r"aten\._fused_(adam|sgd|adagrad)": "Use the optimiser in torch.optim, with fused=True or not.",
    "polynomial": "Write out the polynomial's recurrence with * and -.",
    r"bessel|airy|aten\.(special_)?i[01]": (
        "If it fills a constant table, save that table once and load it on every machine. "
        "torch.kaiser_window is supported."
    ),
    "special_ndtri": "Use 2 ** 0.5 * torch.erfinv(2 * p - 1), in float64.",
    "fractional_max_pool": "Use adaptive_max_pool2d or adaptive_max_pool3d.",
    "margin_loss": "Write the loss with gather, clamp and sum.",
    "linear_cross_entropy": "Leave out its options, so that it is not computed in chunks.",
    "flex_attention": "Use scaled_dot_product_attention with a mask.",
    r"^higher_order": "Write it with Python's own if, for or while.",
    r"^(?!aten\.)": "Its kernel is out of the mode's sight. Write it in plain torch, with rule().",
    "": "Write it with the ops that docs/ops.md lists.",
}


def advised(refusal: str, name: str) -> str:
    way = next(text for pattern, text in _WAYS.items() if re.search(pattern, refusal))
    escape = (
        f'With allow=[{name!r}] or unsupported="warn", torch runs its own instead. That gives up '
        "the guarantee: its bits, and all that follows from them, can differ."
    )
    return " ".join(filter(None, [f"{refusal}.", way, escape]))
