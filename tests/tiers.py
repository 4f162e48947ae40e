"""Which tests each command runs. Each line is the start of some tests' ids, as an expression."""

import re

# Sweeps, and further cases of what `make test` checks already. `make soak` runs these.
SOAK = r"""
torch/test_sweep.py::test_(nothing_changes|another_cpu)
torch/test_fusions.py::test_fused_and_separate.*-(?!f4)[^-]*$
torch/test_batch_trainer.py::test_the_weights_do_not.*\[(?!language|two means)
torch/test_batch_trainer.py::test_the_usual_trainer.*\[(?!language)
torch/test_batch_trainer.py::test_an_example.*\[trainer
torch/test_trainer_splits.py::test_one_set.*\[(?!masking\]|a stream)
torch/test_trainer_splits.py::test_resuming.*-[124]\]
torch/test_trainer_splits.py::test_(a_spawned_worker|the_usual_trainer)
torch/test_trainer_splits.py::test_what_follows.*-1\]
torch/test_trainers.py
torch/test_layouts.py::test_(the_example|other_models|sequence_par|.*\[[34]\])
torch/test_cliffs.py::test_the_benchmark_calls
torch/test_models.py::test_training_on_an_imitation.*\[default
torch/test_mode_scopes.py::test_run_under_torchrun
cpu/test_scatter.py::test_more_than_2_to_the_31
test_first_run.py::test_compile_covers
test_package.py::test_notebook
"""


def matcher(lines):
    return re.compile(f"tests/({'|'.join(lines.strip().splitlines())})").match
