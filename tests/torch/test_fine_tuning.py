"""TRL, Accelerate and Lightning."""

import functools
import random

import pytest
import torch

import reprosum.torch as rt
from tests import fine_tuning, runs
from tests.fine_tuning import BATCH, by_lightning, by_trl, hash_of, trl_trainer, with_lora
from tests.launcher import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

NAMES = "SFT", "DPO", "GRPO", "Accelerate", "Lightning"
whole = functools.cache(lambda name: hash_of(name, BATCH))


@pytest.mark.parametrize("name", NAMES)
def test_any_batch_size_per_device(name):
    assert hash_of(name, 1) == whole(name)


def test_two_ranks():
    printed = torchrun(2, "-m", "tests.fine_tuning", "2", *NAMES)
    assert printed.split()[-len(NAMES) :] == [*map(whole, NAMES)]


@pytest.mark.parametrize("name", NAMES[:3])
def test_trls_own_trainer_follows_the_split(name):
    with rt.reproducible():
        assert by_trl(name, 1, ours=False) != by_trl(name, BATCH, ours=False)


@pytest.mark.parametrize("name", NAMES[:2])
def test_the_gradients_are_trls(name):
    def trained(ours):
        trainer = trl_trainer(name, BATCH, ours, optim="sgd", learning_rate=1.0, max_steps=1)
        for model in trainer.model, getattr(trainer, "ref_model", trainer.model):
            model.model.layers[0].self_attn.attention_dropout = 0
        with rt.reproducible():
            trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(trained(True), trained(False))


VARIANTS = {
    "SFT with LoRA": ("SFT", {"extra": with_lora(), "bf16": True}),
    "SFT by dft": ("SFT", {"loss_type": "dft"}),
    "DPO with dropout": ("DPO", {"disable_dropout": False, "loss_type": ["ipo", "hinge"]}),
    "GRPO twice, with a reference": (
        "GRPO",
        {
            "num_iterations": 2,
            "beta": 0.1,
            "extra": with_lora(),
            "loss_type": "grpo",
            "max_steps": 3,
        },
    ),
    "GRPO by bnpo": ("GRPO", {"loss_type": "bnpo", "mask_truncated_completions": True}),
    "GRPO by dr_grpo": ("GRPO", {"loss_type": "dr_grpo"}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_options(variant):
    name, options = VARIANTS[variant]
    assert by_trl(name, 1, **options) == by_trl(name, BATCH, **options)


def drawn_rewards(completions, **_):
    return [random.random() for _ in completions]


@pytest.mark.parametrize(
    ("name", "options", "text"),
    [
        ("DPO", {"loss_type": "aot"}, "no mean over the pairs"),
        ("GRPO", {"top_entropy_quantile": 0.5}, "top_entropy_quantile"),
        ("GRPO", {"steps_per_generation": 4}, "generation batch"),
        ("GRPO", {"extra": {"reward_funcs": drawn_rewards}}, "reward function draws"),
    ],
)
def test_what_would_follow_the_split_is_refused(name, options, text):
    with pytest.raises(NotImplementedError, match=text):
        by_trl(name, 2, **options)


def test_the_two_recipes_agree():
    assert whole("Accelerate") == whole("Lightning")


@pytest.mark.parametrize("stop", [2, 3])
def test_lightning_resumes_inside_an_epoch_or_at_its_end(stop, tmp_path):
    by_lightning(2, stop, end=tmp_path / "saved")
    assert by_lightning(3, start=tmp_path / "saved") == whole("Lightning")


def test_lightnings_automatic_optimisation_is_refused():
    with pytest.raises(RuntimeError, match="automatic_optimization = False"):
        by_lightning(2, is_automatic=True)


@pytest.mark.parametrize("between", [None, "zero_grad", "zeros", "step", "by hand"])
def test_a_step_after_a_block_for_each_part_is_refused_unless_that_was_meant(between):
    model = runs.built(runs.Text)
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), rt.fingerprint(model)
    actions = {
        "zero_grad": optimiser.zero_grad,
        "zeros": lambda: optimiser.zero_grad(set_to_none=False),
        "step": optimiser.step,
        "by hand": lambda: model.last.bias.detach().add_(1),
    }
    with rt.reproducible():
        for step in fine_tuning.loader_of(model, 3).steps(0, 2):
            actions.get(step.number and between, lambda: None)()
            with rt.global_batch(model) as batch:
                model.add_terms(batch, step)
        if between is None:
            with pytest.raises(RuntimeError, match="only the last would count"):
                optimiser.step()
        else:
            optimiser.step()
    assert (rt.fingerprint(model) == before) == (between is None)
