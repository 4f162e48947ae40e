import pytest

from tests.gpu_emulator import emulated_gpu


@pytest.fixture
def gpu():
    with emulated_gpu(seed=1) as gpu:
        yield gpu
