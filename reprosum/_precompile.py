"""Fills the CPU's kernel cache ahead of time, on every core."""

import multiprocessing
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed

from tqdm import tqdm  # type: ignore[import-untyped]

from reprosum.cpu.backend import variants


def main(halves: Iterable[str]) -> None:
    workers = ProcessPoolExecutor(None, multiprocessing.get_context("spawn"), variants.start_worker)
    try:
        started = [workers.submit(variants.compile_job, *job) for job in variants.jobs(halves)]
        for done in tqdm(as_completed(started), "compiling", len(started), unit="kernel"):
            done.result()
    finally:
        workers.shutdown(cancel_futures=True)
