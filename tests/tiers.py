"""Which tests each command runs. Each line is the start of some tests' ids, as an expression."""

import re

# Sweeps, and further cases of what `make test` checks already. `make soak` runs these.
SOAK = r"""
api/test_backends.py.*\[emulator-2
api/test_backends.py::test_(every_16|fold).*\[emulator.*(3-tight-b?float16|1-bfloat16)
api/test_backends.py::test_(sums_and_means.*complex64|integers_wrap.*-(i1|u2)|a_result_of.*-u8)
api/test_built.py::test_against_the_oracle_on.*\[emulator-2
cpu/test_scatter.py::test_more_than_2_to_the_31
cuda/test_graphs.py::test_(training_gives|each_recipe_replays)
libraries/test_torch.py::test_(compile_without|opcheck).*complex
test_first_run.py::test_(compile_covers|the_notice)
test_package.py::test_notebook
torch/test_batch_trainer.py::test_(the_weights_do_not|the_usual_trainer).*\[(?!language)
torch/test_batch_trainer.py::test_an_example
torch/test_batch_uses.py::test_(an_encoder_and|.*_model_gives.*\[(mamba|mixtral|beit))
torch/test_cliffs.py::test_(the_benchmark_calls|a_rollouts.*\[float32)
torch/test_fine_tuning.py::test_(two_ranks|other_options\[(?!SFT with)|trls_own.*\[(?!SFT))
torch/test_force_fields.py::test_ranks
torch/test_fusions.py::test_fused_and_separate.*-(?!f4)[^-]*$
torch/test_layouts.py::test_(the_example|other_models|sequence_par|when_a_rank|.*\[[34]\])
torch/test_loader.py::test_any_ranks
torch/test_mode_interrupts.py::test_an_interrupt_at_any_line\[step-False
torch/test_mode_op_infos.py::test_op\[nn.functional.max_pool[23]d
torch/test_mode_scopes.py::test_run_under_torchrun
torch/test_models.py::test_training_on_an_imitation
torch/test_step_traces.py::test_the_example_passes_it_on_ranks
torch/test_sweep.py::test_(nothing_changes|another_cpu)
torch/test_traces.py::test_a_rotary_table
torch/test_trainer_splits.py::test_one_set.*\[(?!masking\]|a stream)
torch/test_trainer_splits.py::test_resuming.*-[124]\]
torch/test_trainer_splits.py::test_(a_spawned_worker|the_usual_trainer)
torch/test_trainer_splits.py::test_what_follows.*-1\]
torch/test_trainers.py
"""

# The longest of the others. `make test-quick` leaves these out, with those that conftest.py finds.
SLOW = r"""
api/test_usual.py::test_the_same_result
(api/test_backends|core/test_elementwise).py::test_every_16_bit
cpu/test_(sums|scatter).py::test_sizes_that_are_threaded
cpu/test_matmul(_bounds)?.py::test_(traps|mixed_dtypes)
cpu/test_plain_paths.py::test_(one_lost_bit|ties)
cpu/test_runtime.py::test_(the_cache_is_used|a_kernels_cache_key|the_kernels_target)
cpu/test_structured.py::test_zeros_and_infinities
libraries/test_torch.py::test_numpy_input_inside
numba/test_cells.py::test_each_threading_layer
torch/test_fusions.py::test_(fused_and_separate|a_bracket_holds)
torch/test_linalg.py::test_residuals
torch/test_mode_interrupts.py::test_an_interrupt_at_any_line
torch/test_mode_settings.py::test_resizing
"""


def matcher(lines):
    return re.compile(f"tests/({'|'.join(lines.strip().splitlines())})").match
