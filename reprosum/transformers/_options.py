"""Every option of TrainingArguments, and why it cannot make the weights follow the split."""

import dataclasses
from typing import Any

import transformers

# Our own loader, batch or evaluation takes these in hand.
HANDLED = [
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "per_device_eval_batch_size",
    "seed",
    "data_seed",
    "label_smoothing_factor",
    "average_tokens_across_devices",
    "include_for_metrics",
    "batch_eval_metrics",
    "eval_use_gather_object",
    "group_by_length",
    "length_column_name",
    "dataloader_num_workers",
    "dataloader_pin_memory",
    "dataloader_persistent_workers",
    "dataloader_prefetch_factor",
    "dataloader_multiprocessing_context",
    "dataloader_in_order",
    "ddp_find_unused_parameters",
    "ddp_bucket_cap_mb",
    "ddp_broadcast_buffers",
    "ddp_static_graph",
    "accelerator_config",
    "split_batches",
    "dispatch_batches",
    "even_batches",
    "use_seedable_sampler",
    "dataloader_drop_last",
]
# Its noise follows the padded length. Where that varies, the rehearsal refuses it.
REHEARSED = ["neftune_noise_alpha"]
# These act once a step or on each sample alone, in the mode, or they change no weight.
HARMLESS = [
    "num_train_epochs",
    "max_steps",
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
    "optim_args",
    "optim_target_modules",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
    "max_grad_norm",
    "bf16",
    "bf16_full_eval",
    "fp16_full_eval",
    "tf32",
    "full_determinism",
    "use_cache",
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "gradient_checkpointing",
    "gradient_checkpointing_kwargs",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
    "torch_empty_cache_steps",
    "remove_unused_columns",
    "label_names",
    "ignore_data_skip",
    "use_cpu",
    "local_rank",
    "ddp_backend",
    "ddp_timeout",
    "non_blocking",
    "gradient_accumulation_kwargs",
    "use_configured_state",
    "liger_kernel_config",
    "fsdp_config",
    "logging_strategy",
    "logging_steps",
    "logging_first_step",
    "logging_dir",
    "logging_nan_inf_filter",
    "log_level",
    "log_level_replica",
    "log_on_each_node",
    "include_num_input_tokens_seen",
    "disable_tqdm",
    "report_to",
    "run_name",
    "project",
    "trackio_space_id",
    "trackio_bucket_id",
    "trackio_static_space_id",
    "debug",
    "skip_memory_metrics",
    "eval_strategy",
    "eval_steps",
    "eval_delay",
    "eval_on_start",
    "eval_do_concat_batches",
    "eval_accumulation_steps",
    "prediction_loss_only",
    "load_best_model_at_end",
    "metric_for_best_model",
    "greater_is_better",
    "output_dir",
    "save_only_model",
    "save_strategy",
    "save_steps",
    "save_on_each_node",
    "save_total_limit",
    "enable_jit_checkpoint",
    "resume_from_checkpoint",
    "restore_callback_states_from_checkpoint",
    "push_to_hub",
    "hub_token",
    "hub_private_repo",
    "hub_model_id",
    "hub_strategy",
    "hub_always_push",
    "hub_revision",
    "do_train",
    "do_eval",
    "do_predict",
]
# Each is refused, for this reason, unless it is off.
REFUSED = {
    "fp16": "whose loss scale can skip steps; use bf16",
    "auto_find_batch_size": "which changes the global batch",
    "use_liger_kernel": "whose kernels the mode cannot see",
    "parallelism_config": "which cuts up the samples or the model; use global_batch itself",
    "fsdp": "Trainer's own FSDP option; use global_batch itself",
    "deepspeed": "DeepSpeed, which adds the gradients itself",
}
# Only these values are accepted. Other optimisers have kernels of their own, or step in backward().
CHOICES = {
    "optim": [
        "adamw_torch",
        "adamw_torch_fused",
        "adamw_anyprecision",
        "adafactor",
        "adagrad",
        "rmsprop",
        "sgd",
        "grokadamw",
        "galore_adamw",
        "galore_adafactor",
        "apollo_adamw",
        "schedule_free_adamw",
        "schedule_free_radam",
        "schedule_free_sgd",
    ],
    "train_sampling_strategy": ["random", "sequential", "group_by_length"],
}
KNOWN = {*HANDLED, *REHEARSED, *HARMLESS, *REFUSED, *CHOICES}


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"reprosum's Trainer does not support {what}")


def _default(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def require_known(trainer: Any) -> None:
    """Refuse unsupported or unknown options. Those of a subclass are left to the rehearsal."""
    args, accelerator = trainer.args, trainer.accelerator
    # accelerate's launcher can turn these on behind the arguments' back.
    in_force = {
        "fp16": accelerator.scaler is not None,
        "parallelism_config": getattr(accelerator, "parallelism_config", None) is not None,
        "fsdp": trainer.is_fsdp_enabled,
        "deepspeed": trainer.is_deepspeed_enabled,
    }
    for name, why in REFUSED.items():
        if getattr(args, name, None) or in_force.get(name):
            raise refusal(f"{name}, {why}")
    if args.n_gpu > 1:
        raise refusal("DataParallel; start one process for each GPU")
    for name, accepted in CHOICES.items():
        value = getattr(args, name, accepted[0])
        if value not in accepted:
            raise refusal(f"{name}={getattr(value, 'value', value)!r}, but only {accepted}")
    config = args.accelerator_config
    for kind, values in (transformers.TrainingArguments, args), (config, config):
        for field in dataclasses.fields(kind):
            if field.name not in KNOWN and getattr(values, field.name) != _default(field):
                raise refusal(f"{field.name}, an option that is newer than this release")
