"""Every key of a DeepSpeed config, and what becomes of it. The table in docs/from-deepspeed.md is made from this."""

import enum
from typing import Any, NamedTuple

from fzero.interop.deepspeed.kinds import (
    Kind,
    apex_switch,
    betas,
    choice,
    dtype,
    flag,
    fraction,
    number,
    positive,
    switch,
    text,
    texts,
    whole,
)


class Fate(enum.StrEnum):
    """What fzero does with a key."""

    HONOURED = "honoured"
    NO_EFFECT = "no effect"
    REFUSED = "refused"


class Key(NamedTuple):
    """One key of a DeepSpeed config: how its value is read, and what fzero does with it."""

    name: str
    fate: Fate
    note: str
    kind: Kind | None = None  # a key with no effect takes anything, even a block
    default: Any = None
    harmless: tuple[Any, ...] = ()  # the values of a refused key that turn its feature off


def _honoured(name: str, kind: Kind, default: Any, note: str) -> list[Key]:
    return [Key(name, Fate.HONOURED, note, kind, default)]


def _no_effect(names: str, note: str) -> list[Key]:
    return [Key(name, Fate.NO_EFFECT, note) for name in names.split()]


def _refused(names: str, note: str, kind: Kind = switch, harmless: tuple[Any, ...] = (False,)) -> list[Key]:
    return [Key(name, Fate.REFUSED, note, kind, None, harmless) for name in names.split()]


_device = choice("none", "cpu", "nvme")
_PARALLEL = "split the model yourself, over another axis of the mesh"
_MICS = "MiCS is fz.Mesh(replica=groups, data=mics_shard_size)"

# By block. Defaults are those of DeepSpeed 0.20.3.
BLOCKS: dict[str, list[Key]] = {
    "": [
        *_honoured("train_batch_size", whole(1), None, "the result's batch_size"),
        *_honoured("train_micro_batch_size_per_gpu", whole(1), None, "batch_size / microbatches / ranks"),
        *_honoured("gradient_accumulation_steps", whole(1), None, "microbatches"),
        *_honoured("gradient_clipping", number, 1.0, "clip_norm; 0 turns it off"),
        *_honoured("communication_data_type", dtype, None, "Precision's grads, which are fp32 if this is"),
        *_no_effect(
            "prescale_gradients gradient_predivide_factor", "it only moves the division of a mean, and so its rounding"
        ),
        *_no_effect(
            "steps_per_print dump_state log_level tensorboard wandb csv_monitor comet",
            "fzero logs nothing; log the metrics that a step returns",
        ),
        *_no_effect(
            "wall_clock_breakdown memory_breakdown flops_profiler comms_logger timers",
            "use fz.trace or torch's profiler",
        ),
        *_no_effect("zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", "any optimizer works at any stage"),
        *_no_effect("activation_checkpointing", "pass remat=True to fz.zero"),
        *_no_effect("compile", "pass compile=True to fz.zero"),
        *_no_effect("checkpoint nebula datastates", "checkpoints are fz.save and fz.load"),
        *_no_effect("dataloader_drop_last", "the data loader is yours"),
        *_no_effect("deterministic_mode", "call torch.use_deterministic_algorithms yourself"),
        *_no_effect("pipeline", "it applies to a PipelineModule only"),
        *_no_effect("data_parallel_size", "the mesh gives the ranks"),
        *_no_effect(
            "aio allgather_size autotuning disable_allgather disable_python_gc graph_harvesting hybrid_engine "
            "seq_parallel_communication_data_type sparse_gradients use_data_before_expert_parallelism vocabulary_size",
            "it tunes DeepSpeed's engine",
        ),
        *_refused("gradient_allreduce_op", "gradients are averaged; scale the loss", choice("mean", "sum"), ("mean",)),
        *_refused(
            "managed_gradient_accumulation",
            "to accumulate by hand, use trainer.gradients and trainer.apply_gradients",
            flag,
            (True,),
        ),
        *_refused("amp", "there is no Apex AMP; use bf16 or fp16", apex_switch),
        *_refused("sequence_parallel_size", _PARALLEL, whole(0), (0, 1)),
        *_refused("expert_parallel", _PARALLEL),
        *_refused("elasticity", "there is no elastic batch size; set train_batch_size"),
        *_refused("curriculum_learning data_efficiency", "choosing and shortening examples is your data loader's job"),
        *_refused(
            "compression_training eigenvalue progressive_layer_drop quantization quantize_training sparse_attention "
            "weight_quantization",
            "fzero does not rewrite the model; do it in the model or the loss",
        ),
    ],
    "optimizer": [
        *_honoured("type", text, None, "fz.optim's adam, adamw, lion or sgd"),
        *_no_effect("legacy_fusion", "it chooses a kernel"),
    ],
    "optimizer.params": [
        *_honoured("lr", number, 1e-3, "the learning rate"),
        *_honoured("betas", betas, (0.9, 0.999), "the decay of the moments"),
        *_honoured("eps", number, 1e-8, "Adam's eps"),
        *_honoured("weight_decay", number, 0.0, "the decay of every leaf that trains"),
        *_honoured("adam_w_mode", flag, True, "whether the type Adam decouples its decay"),
        *_honoured("torch_adam", flag, False, "whether a decoupled decay defaults to torch's 0.01"),
        *_honoured("momentum", number, 0.0, "SGD's momentum"),
        *_honoured("nesterov", flag, False, "SGD's nesterov"),
        *_no_effect("capturable differentiable foreach fused set_grad_none", "it chooses a kernel"),
        *_refused("amsgrad maximize", "pass your own fz.optim.from_torch", flag),
        *_refused("dampening", "pass your own fz.optim.from_torch", number, (0,)),
        *_refused("bias_correction", "Adam's moments are always debiased", flag, (True,)),
        *_refused("fp32_optimizer_states", "the moments are as wide as the master weights", flag, (True,)),
        *_refused("max_grad_norm", "use gradient_clipping", number, (0,)),
    ],
    "scheduler": [*_honoured("type", text, None, "DeepSpeed's own formula, step for step")],
    "scheduler.params": [
        *_honoured("warmup_min_lr", number, 0.0, "the rate before the warm-up"),
        *_honoured("warmup_max_lr", number, None, "the rate after the warm-up"),
        *_honoured("warmup_num_steps", whole(0), 1000, "the warm-up's length, which is at least 2"),
        *_honoured("warmup_type", choice("log", "linear"), "log", "the warm-up's shape"),
        *_honoured("total_num_steps", whole(1), None, "where the decay ends"),
        *_honoured("warmup_min_ratio", number, 0.0, "the share of lr before the warm-up"),
        *_honoured("cos_min_ratio", number, 1e-4, "the share of lr after the decay"),
        *_honoured("lr_range_test_min_lr", number, 1e-3, "the first rate"),
        *_honoured("lr_range_test_step_size", whole(1), 2000, "the steps in an interval"),
        *_honoured("lr_range_test_step_rate", number, 1.0, "the growth in an interval"),
        *_honoured("lr_range_test_staircase", flag, False, "whether the rate is level within an interval"),
        *_honoured("cycle_min_lr", number, None, "the rate at the cycle's ends"),
        *_honoured("cycle_max_lr", number, None, "the rate at the cycle's peak"),
        *_honoured("cycle_first_step_size", whole(1), 2000, "the steps up"),
        *_honoured("cycle_second_step_size", whole(0), None, "the steps down"),
        *_honoured("cycle_first_stair_count", whole(0), 0, "the stairs up; 0 is a line"),
        *_honoured("cycle_second_stair_count", whole(0), None, "the stairs down; 0 is a line"),
        *_honoured("decay_step_size", whole(0), 0, "the steps in an interval after the cycle"),
        *_honoured("decay_lr_rate", number, 0.0, "the rate's decay in an interval"),
        *_honoured("cycle_momentum", flag, True, "whether the first beta cycles, with the second at 0.99"),
        *_honoured("cycle_min_mom", fraction, 0.8, "the first beta at the cycle's peak"),
        *_honoured("cycle_max_mom", fraction, 0.9, "the first beta at the cycle's ends"),
        *_honoured("decay_mom_rate", number, 0.0, "the first beta's growth in an interval"),
        *_refused("last_batch_iteration", "a schedule resumes with the state; load one", whole(-1), (-1,)),
    ],
    "fp16": [
        *_honoured("enabled", flag, False, "precision"),
        *_honoured("loss_scale", number, 0.0, "a fixed loss scale; 0 makes it dynamic"),
        *_honoured("initial_scale_power", whole(0, 127), 16, "Precision's loss_scale, as a power of 2"),
        *_honoured("loss_scale_window", whole(1), 1000, "Precision's growth_interval"),
        *_honoured("min_loss_scale", positive, 1.0, "Precision's min_loss_scale"),
        *_honoured("hysteresis", whole(1), 2, "Precision's hysteresis"),
        *_refused("consecutive_hysteresis", "overflows are counted until the scale next doubles", flag),
        *_no_effect("auto_cast", "each operation casts its own operands"),
        *_refused("fp16_master_weights_and_grads", "with precision=, master weights are fp32", flag),
    ],
    "bf16": [
        *_honoured("enabled", flag, False, "precision"),
        *_no_effect("check_grad_overflow", "a gradient that is not finite always skips the update"),
        *_no_effect("immediate_grad_update", "it tunes DeepSpeed's engine"),
        *_refused(
            "bf16_master_weights_and_grads bf16_optimizer_states",
            "with precision=, master weights and moments are fp32",
            flag,
        ),
    ],
    "torch_autocast": [
        *_refused("enabled", "use bf16 or fp16, or torch.autocast inside the loss", flag),
        *_no_effect("dtype lower_precision_safe_modules", "autocast is off"),
    ],
    "data_types": [
        *_honoured("grad_accum_dtype", dtype, None, "Precision's grads, which are fp32 if this is"),
        *_honoured("keep_in_fp32_modules", texts, None, "Precision's keep_fp32, as parts of a path"),
        *_honoured("param_dtype", dtype, None, "it must repeat what fp16 and bf16 say"),
        *_refused("buffer_dtype", "buffers keep their dtype; cast them in the model", dtype, ()),
    ],
    "zero_optimization": [
        *_honoured("stage", whole(0, 3), 0, "stage"),
        *_honoured("zero_quantized_weights", flag, False, "Quantize's weights, in int8"),
        *_honoured("zero_quantized_gradients", flag, False, "Quantize's grads, in int4"),
        *_honoured("zero_hpz_partition_size", whole(0), 1, "hpz, on a mesh whose data axis has this size"),
        *_honoured("mics_shard_size", whole(-1), -1, _MICS),
        *_no_effect("mics_hierarchical_params_gather", _MICS),
        *_no_effect(
            "stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold "
            "stage3_param_persistence_threshold",
            "to keep weights gathered, pass keep_gathered to fz.zero",
        ),
        *_no_effect(
            "allgather_bucket_size allgather_partitions contiguous_gradients overlap_comm reduce_bucket_size "
            "reduce_scatter round_robin_gradients stage3_allgather_sequential stage3_prefetch_bucket_size "
            "stage3_use_all_reduce_for_fetch_params sub_group_size use_multi_rank_bucket_allreduce",
            "fzero packs, prefetches and overlaps its transfers by itself",
        ),
        *_no_effect("leaf_module stage3_module_granularity_threshold", "repeated blocks are found; see fz.gathered"),
        *_no_effect(
            "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint "
            "stage3_gather_16bit_weights_on_model_save",
            "checkpoints are fz.save, fz.load and fz.export",
        ),
        *_no_effect("ignore_unused_parameters", "an unused parameter has gradient zero"),
        *_no_effect(
            "compute_grad_norm cpu_offload_use_pin_memory enable_sanity_checks legacy_stage1 log_trace_cache_warnings "
            "memory_efficient_linear override_module_apply parameter_alignment reflow "
            "retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory",
            "it tunes DeepSpeed's engine",
        ),
        *_refused("zenflow", "there is no ZenFlow: each step updates every parameter"),
        *_refused("zero_quantized_nontrainable_weights", "frozen weights are not stored quantised", flag),
        *_refused("zeropp_loco_param", "there is no LoCo: quantised gradients have no error feedback"),
    ],
    "zero_optimization.offload_optimizer": [
        *_honoured("device", _device, "none", "Offload's optimizer, which takes the fp32 masters too"),
        *_honoured("nvme_path", text, None, "the folder for the optimizer's state"),
        *_no_effect("ratio", "all of the optimizer's state is offloaded, or none"),
        *_no_effect(
            "buffer_count cpuadam_cores_perc fast_init pin_memory pipeline_read pipeline_write super_offload",
            "fzero sizes, pins and overlaps its buffers by itself",
        ),
    ],
    "zero_optimization.offload_param": [
        *_honoured("device", _device, "none", "Offload's params"),
        *_honoured("nvme_path", text, None, "the folder for the parameters"),
        *_no_effect(
            "buffer_count buffer_size max_in_cpu pin_memory", "fzero sizes, pins and overlaps its buffers by itself"
        ),
    ],
    "tensor_parallel": [
        *_refused("autotp_size", _PARALLEL, whole(0), (0, 1)),
        *_no_effect(
            "dtype keep_module_on_host partition_config preset_model tp_overlap_comm vocab_parallel_ce_backend "
            "vocab_parallel_embedding vocab_parallel_lm_head",
            "tensor parallelism is off",
        ),
    ],
    "tensor_parallel.tp": [
        *_refused("tp_size", _PARALLEL, whole(0), (0, 1)),
        *_no_effect("tp_grain_size", "tensor parallelism is off"),
    ],
}

KEYS = {f"{block}.{key.name}".removeprefix("."): key for block, keys in BLOCKS.items() for key in keys}

# Other spellings of a block or a key.
ALIASES = {
    "bfloat16": "bf16",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": (
        "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    ),
    **{name.replace(".stage3_", "."): name for name in KEYS if ".stage3_" in name},
}

# Flags of older versions: the key that each stands for, and its values for false and for true.
OLD_FLAGS = {
    "zero_optimization": ("zero_optimization.stage", (0, 1)),
    "zero_optimization.cpu_offload": ("zero_optimization.offload_optimizer.device", ("none", "cpu")),
    "zero_optimization.cpu_offload_param": ("zero_optimization.offload_param.device", ("none", "cpu")),
}
