"""Runs the checks over many cases. `most` limits the cases of each op and dtype."""

import collections
import contextlib
import functools
import itertools
import json
import pickle
import re
import tempfile
import warnings

import torch

import reprosum.torch as rt
from tests.helpers import run_python
from tests.op_infos import OPS
from tests.sweep import checks
from tests.sweep.cases import NAMES, cases_of

DTYPES = torch.float32, torch.float64
# (check, a pattern of op names): why the check does not apply.
EXEMPT = {
    ("strides|permuted|alone", "as_strided.*"): "it addresses memory, not elements",
    ("alone", ".*batch_norm.*"): "torch's own kernel crashes on sizes that do not fit",
    ("alone", ".*max_pool3d"): "likewise",
    ("alone", "native_group_norm|.*pinv.hermitian"): "torch does not check an empty input's sizes",
    ("duplicates", ".*dropout.*"): "for p=1, torch multiplies by memory that was never written",
    ("permuted|alone", "_segment_reduce.*|.*ctc_loss"): "torch crashes on lengths that do not fit",
    ("permuted|alone", "nextafter|multinomial|bernoulli"): "unrelated results pass for equal ones",
    ("permuted", ".*linear_cross_entropy"): "one sample's weight cancels, but for its rounding",
    ("permuted", "histogramdd"): "a density divides by each axis's widths in turn",
    ("permuted", "corrcoef"): "both axes of its result move",
    (
        "permuted",
        "pca_lowrank|svd(_lowrank)?|pinverse|logdet|norm.nuc"
        "|linalg.(s?(log)?det|cond|lstsq.*|(matrix_)?norm|matrix_power|p?inv.*|qr|solve.*)"
        "|linalg.(svd(vals)?|tensor(inv|solve))",
    ): "a factorisation takes rows and columns in their order",
    ("device", "nn.functional.relu"): "a rule gives CUDA the CPU's sign of zero",
    (".*", "chalf"): "complex32 has no fingerprint",
}


OTHER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_CBWR": "COMPATIBLE",
    "OMP_NUM_THREADS": "1",
}


def _quietly(function):
    @functools.wraps(function)
    def quiet(*arguments, **options):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the tensors are tiny, and a second thread would only spin
        try:
            with warnings.catch_warnings(action="ignore"):
                return function(*arguments, **options)
        finally:
            torch.set_num_threads(threads)

    return quiet


class Findings:
    def __init__(self):
        self.faults, self.comparisons = [], collections.Counter()
        self.safe, self.ran = set(), set()
        self.sampled, self.refused = set(), set()  # of OpInfo's ops, in float32

    @contextlib.contextmanager
    def crashes_in(self, place, check):
        try:
            yield
        except checks.Crashed as crash:
            self.faults.append(f"{place}: {check.__name__} crashed with {crash}")


def _runs(case, block):
    """The checks report a crash."""
    with contextlib.suppress(checks.Inapplicable, checks.Crashed):
        checks.run(case, block)
        return True
    return False


def _checks_of(name, dtype):
    return [
        check
        for check in checks.CHECKS
        if not any(
            re.fullmatch(kinds, check.__name__)
            and re.fullmatch(f"({ops})(, .*)?", f"{name}, {dtype}")
            for kinds, ops in EXEMPT
        )
    ]


@_quietly
def sweep(names, most=None, make_block=rt.reproducible):
    found = Findings()
    for name in names:
        for dtype in DTYPES:
            for number, case in enumerate(cases_of(name, dtype, most)):
                place = f"{name}, {dtype}, case {number}"
                for check in _checks_of(name, dtype):
                    with contextlib.suppress(checks.Inapplicable), found.crashes_in(place, check):
                        for label, differs in check(case, make_block()):
                            found.comparisons[check.__name__] += 1
                            if differs:
                                found.faults.append(f"{place}: {label}")
                if has_run := _runs(case, mode := rt.reproducible()):
                    found.safe |= set(mode.report()["safe"])
                    found.ran.add(name)
                if dtype == torch.float32 and name in OPS:
                    found.sampled.add(name)
                    if not has_run and _runs(case, contextlib.nullcontext()):
                        found.refused.add(name)
    return found


@_quietly
def hashes(pickled_cases):
    """Return each case's hash in the mode and out of it, or None if it does not run."""
    found = []
    for case in map(pickle.loads, pickled_cases):
        found.append(None)
        with contextlib.suppress(checks.Inapplicable):
            blocks = rt.reproducible(), contextlib.nullcontext()
            found[-1] = [rt.fingerprint(checks.run(case, block)) for block in blocks]
    return found


@_quietly
def on_another_cpu(most):
    """Return how many cases were compared, those where the mode differs, and where torch does."""
    cases = {}
    for name, dtype in itertools.product(set(NAMES) - {"chalf"}, DTYPES):
        for number, case in enumerate(cases_of(name, dtype, most)):
            with contextlib.suppress(AttributeError, TypeError):  # a few hold a lambda
                cases[f"{name}, {dtype}, case {number}"] = pickle.dumps(case)
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(list(cases.values()), file)
        file.flush()
        code = f"""import json, pickle; from tests.sweep import runs
print(json.dumps(runs.hashes(pickle.load(open({file.name!r}, "rb")))))"""
        there = json.loads(run_python(code, **OTHER_CPU).splitlines()[-1])
    ran = [row for row in zip(cases, hashes(cases.values()), there, strict=True) if all(row)]
    ours, torchs = ([label for label, a, b in ran if a[n] != b[n]] for n in range(2))
    return len(ran), ours, torchs


@_quietly
def on_the_emulator(name, most=None):
    """Return how many cases were compared with the CPU, and those that differ there."""
    from tests.gpu_emulator import emulated_gpu

    compared, faults = 0, []
    for dtype in DTYPES if name != "chalf" else ():
        for number, case in enumerate(cases_of(name, dtype, most)):
            if not _runs(case, rt.reproducible()):
                continue
            compared, wanted = compared + 1, rt.fingerprint(checks.run(case, rt.reproducible()))
            with emulated_gpu(seed=number) as gpu, gpu.tensors():
                try:
                    is_right = rt.fingerprint(checks.run(case, rt.reproducible())) == wanted
                    fault = None if is_right else "other bits"
                except (checks.Inapplicable, checks.Crashed) as error:
                    fault = repr(error.__cause__)
                if fault:
                    faults.append(f"{name}, {dtype}, case {number}: {fault}")
    return compared, faults
