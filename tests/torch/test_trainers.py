"""Trainers and models that need factorisations, transforms, draws and sparse products."""

import json

import pytest

from tests.helpers import run_python
from tests.sweep.runs import OTHER_CPU

pytestmark = pytest.mark.slow


def test_each_has_one_hash_under_two_cpu_settings_where_torch_has_two():
    code = "from tests import trainers; trainers.print_hashes()"
    here, there = (
        json.loads(run_python(code, **each).splitlines()[-1]) for each in ({}, OTHER_CPU)
    )
    agree = {name: [a == b for a, b in zip(here[name], there[name], strict=True)] for name in here}
    assert len(agree) == 6 and agree == {name: [True, False] for name in agree}
