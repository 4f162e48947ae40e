"""What users have stored must always open, and damaged bytes must never."""

import copy
import hashlib
import json
import pickle
import pkgutil
import struct

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reprosum as rs
from tests import oracle
from tests.backends import open_backend
from tests.helpers import ROOT, assert_same_bits

# Never write these files again. A new version adds files of its own.
STORED = ROOT / "tests" / "stored"
VERSION_1 = [
    json.loads(line) for line in (STORED / "accumulators-v1.jsonl").read_text().splitlines()
]
SOUND = [bytes.fromhex(case["bytes"]) for case in VERSION_1]


def sealed(body):
    return body + hashlib.sha256(body).digest()


@pytest.mark.parametrize("case", VERSION_1, ids=lambda case: f"{case['dtype']} {case['fold']}")
def test_version_1(case):
    terms = np.frombuffer(bytes.fromhex(case["terms"]), case["dtype"]).reshape(case["shape"])
    data, wanted = bytes.fromhex(case["bytes"]), oracle.reduce(terms, 0, fold=case["fold"])
    for total in rs.Accumulator.from_bytes(data), pickle.loads(bytes.fromhex(case["pickle"])):
        assert_same_bits(total.result(), wanted)
        assert total.to_bytes() == data
    again = rs.Accumulator(terms.shape[1:], terms.dtype, fold=case["fold"]).add(terms[::-1])
    assert again.to_bytes() == data


def exact_scalar(first, *totals, shape=()):
    """Follow docs/accumulator.md by hand."""
    header = b"reprosum" + struct.pack(f"<HBBI{len(shape)}Q", 1, 3, 0, len(shape), *shape)
    return sealed(header + struct.pack(f"<iIQ{len(totals)}q", first, len(totals), 0, *totals))


def test_the_documented_layout():
    assert rs.Accumulator().add(2.5).to_bytes() == exact_scalar(-1, -(2**39), 3)
    # Bins far below any float64 are for exact products. This one breaks a tie.
    product = rs.Accumulator.from_bytes(exact_scalar(-54, 1))
    assert product.add([1, 2.0**-53]).result() == 1 + 2.0**-52


def test_every_truncation_and_every_flipped_bit():
    data = SOUND[0]
    damaged = [data[:size] for size in range(len(data))] + [data + b"\0"]
    for at in range(8 * len(data)):
        damaged.append((int.from_bytes(data) ^ 1 << at).to_bytes(len(data)))
    for each in damaged:
        with pytest.raises(ValueError, match=r"^data "):
            rs.Accumulator.from_bytes(each)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (sealed(SOUND[0][:8] + b"\2\0" + SOUND[0][10:-32]), "version 2, .* newer reprosum"),
        (exact_scalar(2**31 - 1, 1), "first bin"),
        (exact_scalar(0, 1, shape=(2**40,)), "shorter than its header"),
        (exact_scalar(0, shape=(2**63, 0)), "its shape"),
        (exact_scalar(0, 2**39), "out of range"),
        (exact_scalar(0, 1, 0), "canonical"),
    ],
)
def test_a_right_checksum_is_not_enough(data, message):
    with pytest.raises(ValueError, match=message):
        rs.Accumulator.from_bytes(data)


def test_a_vast_shape_with_no_terms_takes_no_memory():
    assert rs.Accumulator.from_bytes(exact_scalar(0, shape=(2**40,))).shape == (2**40,)


@settings(max_examples=1500)
@given(st.sampled_from(SOUND), st.integers(8, 150), st.integers(0, 8), st.data())
def test_fuzzed_bytes_are_refused_or_are_a_sound_state(sound, at, cut, data):
    patch = data.draw(st.binary(min_size=cut, max_size=cut) | st.binary(max_size=9))
    body = sound[:-32]
    altered = sealed(body[:at] + patch + body[at + cut :])
    try:
        total = rs.Accumulator.from_bytes(altered)
    except ValueError:
        return
    assert total.to_bytes() == altered
    if np.prod(total.shape, dtype=float) < 1000:
        assert total.add(np.ones(total.shape)).result().shape == total.shape


PICKLES = json.loads((STORED / "pickles-v1.json").read_text())


def unpickled(name):
    return pickle.loads(bytes.fromhex(PICKLES[name]))


def test_pickles_that_name_private_modules_and_libraries():
    for path, function in unpickled("functions").items():
        assert function is pkgutil.resolve_name(path)
    assert_same_bits(unpickled("accumulator of tensors").result(), torch.tensor([1, 6]).bfloat16())
    weight, grads = unpickled("GradAccumulator")
    weight.sum().backward()
    grads.add()
    grads.finish()
    assert weight.grad.tolist() == [4, 4]
    with copy.deepcopy(unpickled("block")) as mode, pytest.warns(match="aten.i0"):
        torch.ones(2).sum().i0()
    assert mode.report()["replaced"] == {"aten.sum": 2}


def test_the_pickled_state_of_an_accumulator_of_cupy_arrays():
    with open_backend("emulator-1") as backend:
        total = rs.Accumulator.__new__(rs.Accumulator)
        total.__setstate__((exact_scalar(-1, -(2**39), 3), "cupy", "0"))
        assert backend.to_host(total.result()) == 2.5 and total.__getstate__()[1:] == ("cupy", "0")
