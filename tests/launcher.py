"""Runs a function in several gloo processes on loopback."""

import datetime
import os
import pickle
import pkgutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.helpers import ROOT, run_script


def launch(name, ranks):
    """Return what the function of this name, "module:function", returns on each rank."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.launcher", name, str(rank), str(ranks), folder],
                cwd=Path(__file__).parent.parent,
                env=environment,
            )
            for rank in range(ranks)
        ]
        try:
            assert [process.wait(600) for process in processes] == [0] * ranks
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def torchrun(processes, *script):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = f"--nproc-per-node={processes}", "--master-addr=127.0.0.1", f"--master-port={port}"
    return run_script("-m", "torch.distributed.run", *options, *script, PYTHONPATH=str(ROOT))


def _main(name, rank, ranks, folder):
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, int(ranks), int(rank))
    Path(folder, rank).write_bytes(pickle.dumps(pkgutil.resolve_name(name)()))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    _main(*sys.argv[1:])
