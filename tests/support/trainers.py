"""Small runs of transformers' Trainer and of TRL's, as they are and with fz.with_zero.

This is also the script that torchrun runs: see its last lines.
"""

import gc
import os
import sys

import torch
import transformers as hf

import fzero as fz
from fzero.sharding.sharded import shard_of
from tests.support.hub import DECODER

os.environ["CI"] = "1"  # TRL then sends no telemetry
WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopq"]
TOLERANCE = 1e-5
COMMON = {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "max_grad_norm": 1.5,
}
SGD = {"optim": "sgd", "learning_rate": 0.3}  # Adam would hide a gradient's scale
ADAMW = {"learning_rate": 0.01, "adam_epsilon": 1e-4}
# The best checkpoint is then an early one, so loading it changes the weights.
WORST_IS_BEST = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "warmup_steps": 0}
WORST_IS_BEST |= {"load_best_model_at_end": True, "greater_is_better": True}


def save_tiny_llama(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>").save_pretrained(folder)
    torch.manual_seed(0)
    config = hf.LlamaConfig(**DECODER, tie_word_embeddings=True, initializer_range=0.2, pad_token_id=0, eos_token_id=1)
    hf.LlamaForCausalLM(config).float().save_pretrained(folder)
    return str(folder)


def sequences(count, seed=0):
    """Of unequal lengths, so that microbatches have unequal numbers of labels."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    return [torch.randint(2, len(WORDS), (length,), generator=generator).tolist() for length in lengths]


def texts(count, seed):
    return [" " + " ".join(WORDS[token] for token in tokens) for tokens in sequences(count, seed)]


def padded(examples):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in examples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def examples(count, seed=0):
    return [{"input_ids": tokens} for tokens in sequences(count, seed)]


def quiet(trainer):
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def plain(name, out, zero, *, cls=hf.Trainer, model=None, given=lambda model: {}, rows=11, **arguments):
    """A Trainer: the stock one if `zero` is None. `given(model)` makes more arguments for its constructor."""
    model = hf.AutoModelForCausalLM.from_pretrained(name) if model is None else model
    config = hf.Seq2SeqTrainingArguments if issubclass(cls, hf.Seq2SeqTrainer) else hf.TrainingArguments
    options = {"train_dataset": examples(rows), "eval_dataset": examples(5, 1), "data_collator": padded} | given(model)
    args = config(out, **COMMON | arguments)
    return quiet(cls(model, args, **options) if zero is None else fz.with_zero(cls)(model, args, zero=zero, **options))


def of_trl(kind, name, out, zero, *, lora=False, given=lambda: {}, rows=11, **arguments):
    """One of TRL's trainers, for a model by name: the stock one if `zero` is None."""
    import datasets
    import peft
    import trl

    def dataset(count, seed):
        columns = {"SFT": ["text"], "KTO": ["prompt", "completion"]}.get(kind, ["prompt", "chosen", "rejected"])
        data = {column: texts(count, seed + index) for index, column in enumerate(columns)}
        if kind == "KTO":
            data["label"] = [row % 2 == 0 for row in range(count)]
        if not arguments.get("precompute_ref_log_probs"):
            return datasets.Dataset.from_dict(data)
        with args.main_process_first():  # TRL passes the results between the processes in a file beside the data
            if args.process_index == 0:
                datasets.Dataset.from_dict(data).save_to_disk(f"{out}/data{seed}")
            return datasets.load_from_disk(f"{out}/data{seed}")

    datasets.disable_progress_bars()
    args = getattr(trl, f"{kind}Config")(out, pad_to_multiple_of=None, **COMMON | arguments)
    options = {"model": name, "args": args, "train_dataset": dataset(rows, 0), "eval_dataset": dataset(5, 10)}
    if lora:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        options["peft_config"] = peft.LoraConfig(r=2, task_type=task, target_modules="all-linear")
    cls, options = getattr(trl, f"{kind}Trainer"), options | given()
    return quiet(cls(**options) if zero is None else fz.with_zero(cls)(zero=zero, **options))


def weights_of(trainer):
    return {name: weight.detach().clone() for name, weight in trainer.model.state_dict().items()}


def logs_of(trainer):
    timed = ("runtime", "per_second", "preparation_time")
    return [{key: float(x) for key, x in row.items() if not key.endswith(timed)} for row in trainer.state.log_history]


def outcome(trainer, **options):
    """The weights and the logs, after training and an evaluation."""
    before = weights_of(trainer)
    trainer.train(**options)
    trainer.evaluate()
    after = weights_of(trainer)
    assert max((after[name] - before[name]).abs().max() for name in after) > 100 * TOLERANCE
    return {"weights": after, "logs": logs_of(trainer)}


def assert_close(ours, theirs, tolerance=TOLERANCE):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


class Smoothed(hf.Trainer):
    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.functional.cross_entropy(outputs.logits.mT, labels, label_smoothing=0.1)
        loss = loss + 0.01 * self.model.model.norm.weight.square().sum()
        return (loss, outputs) if return_outputs else loss


class OwnStep(hf.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        loss = model(**self._prepare_inputs(inputs)).loss / 3
        self.accelerator.backward(loss)
        return loss.detach()


class OneRowFits(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training and len(inputs["labels"]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().compute_loss(model, inputs, *args, **kwargs)


class Freezing(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        model.model.norm.weight.requires_grad_(state.global_step >= 2)


class EditingGradients(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        torch.nn.utils.clip_grad_norm_(model.model.layers[0].parameters(), 0.1)
        model.model.norm.weight.grad.mul_(3)
        model.lm_head.weight.grad = model.lm_head.weight.grad.clamp(-0.01, 0.01)


class Shrinking(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        model.model.norm.weight.data.mul_(0.9)


def one_cycle(model):
    """Two rates, weights that are in no group, and betas that change at each step."""
    groups = [{"params": model.model.layers[0].parameters()}, {"params": model.model.layers[1].parameters()}]
    optimizer = torch.optim.AdamW(groups, eps=1e-4)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=8))}


def accuracy(prediction):
    counted = prediction.label_ids != -100
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids)[counted].mean()}


def generating(name, out, zero):
    torch.manual_seed(0)
    sizes = {"vocab_size": 19, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))
    metrics = {"compute_metrics": lambda prediction: {"tokens": prediction.predictions.clip(0).sum()}}
    options = {"predict_with_generate": True, "generation_max_length": 6}
    return plain(name, out, zero, cls=hf.Seq2SeqTrainer, model=model, given=lambda model: metrics, **options, **SGD)


def _plain(**options):
    return lambda name, out, zero: plain(name, out, zero, **options)


def _trl(kind, **options):
    return lambda name, out, zero: of_trl(kind, name, out, zero, **options)


def _with(**options):
    return lambda model: options


def _early_stopping(model):
    return {"callbacks": [hf.EarlyStoppingCallback(1)]}


# Each case: the options for zero=, and a function that makes the trainer.
CASES = {
    "sgd": ({}, _plain(**SGD, optim_args="momentum=0.9", given=_with(compute_metrics=accuracy))),
    "adamw": ({"stage": 2}, _plain(**ADAMW, lr_scheduler_type="cosine", activation_checkpointing=True)),
    "stage_0": ({"stage": 0}, _plain(**SGD, max_grad_norm=0, average_tokens_across_devices=False)),
    "offload": ({"stage": 1, "offload": "cpu"}, _plain(**ADAMW, eval_strategy="steps", eval_on_start=True)),
    "hpz": ({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2, "offload_param": {"device": "cpu"}}},
            _plain(**SGD, **WORST_IS_BEST, activation_checkpointing=True)),
    "plateau": ({}, _plain(**SGD, lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps",
                           lr_scheduler_kwargs={"patience": 0, "threshold": 0.5})),
    "adafactor": ({}, _plain(optim="adafactor", learning_rate=0.01)),
    "adagrad": ({}, _plain(optim="adagrad", learning_rate=0.01, optim_args="eps=1e-4")),
    "rmsprop": ({}, _plain(optim="rmsprop", learning_rate=0.001, optim_args="eps=1e-4")),
    "optimizers": ({}, _plain(given=one_cycle)),
    "compute_loss": ({}, _plain(**SGD, cls=Smoothed)),
    "training_step": ({}, _plain(**SGD, cls=OwnStep)),
    "freezing": ({}, _plain(**ADAMW, given=_with(callbacks=[Freezing]))),
    "editing": ({}, _plain(**SGD, given=_with(callbacks=[EditingGradients, Shrinking]))),
    "smoothing": ({}, _plain(**SGD, label_smoothing_factor=0.1, include_num_input_tokens_seen="all")),
    "best": ({}, _plain(**SGD, **WORST_IS_BEST, save_total_limit=1, given=_early_stopping)),
    "best_model_only": ({}, _plain(**SGD, **WORST_IS_BEST, save_only_model=True)),
    "out_of_memory": ({}, _plain(**SGD, cls=OneRowFits, auto_find_batch_size=True, gradient_accumulation_steps=1)),
    "seq2seq": ({}, generating),
    "sft": ({}, _trl("SFT", **SGD)),
    "sft_adamw": ({"stage": 2}, _trl("SFT", **ADAMW, packing=True, max_length=12, loss_type="dft")),
    "sft_lora": ({}, _trl("SFT", **SGD, lora=True, activation_checkpointing_kwargs={"use_reentrant": True},
                          ddp_find_unused_parameters=False)),
    "sft_lora_best": ({}, _trl("SFT", **SGD, **WORST_IS_BEST, lora=True, save_only_model=True)),
    "dpo": ({}, _trl("DPO", **SGD)),
    "dpo_adamw": ({"stage": 2}, _trl("DPO", **ADAMW, sync_ref_model=True, ref_model_sync_steps=2)),
    "dpo_lora": ({}, _trl("DPO", **SGD, lora=True)),
    "dpo_precomputed": ({"stage": 1}, _trl("DPO", **SGD, precompute_ref_log_probs=True)),
    "kto": ({}, _trl("KTO", **SGD)),
    "reward": ({}, _trl("Reward", **SGD)),
    "reward_adamw": ({"stage": 1}, _trl("Reward", **ADAMW, center_rewards_coefficient=0.1)),
    "reward_lora": ({}, _trl("Reward", **SGD, lora=True)),
}  # fmt: skip


def compare(case, name, out):
    """Check that a case has the stock trainer's weights and logs. Return the largest difference of a weight."""
    zero, make = CASES[case]
    theirs, ours = outcome(make(name, f"{out}/{case}/stock", None)), outcome(make(name, f"{out}/{case}/zero", zero))
    assert_close(ours, theirs)
    return max((ours["weights"][key] - x).abs().max().item() for key, x in theirs["weights"].items())


def resumable(kind, name, out, zero):
    """A run of 6 examples a step on 1, 2 or 3 ranks, which saves within its second epoch."""
    sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 6 // int(os.environ.get("WORLD_SIZE", 1))}
    options = ADAMW | sizes | {"max_steps": 5, "save_strategy": "steps", "save_steps": 3, "rows": 12}
    return plain(name, out, zero, **options) if kind == "plain" else of_trl(kind, name, out, zero, lora=True, **options)


def _compare_all(name, out, *cases):
    for case in cases:
        print(f"{case} differs by {compare(case, name, out):.1e}", flush=True)


def _train_resumable(name, out, checkpoints=None):
    for kind in ("plain", "DPO"):
        trainer = resumable(kind, name, f"{out}/{kind}", {})
        trainer.train(checkpoints and f"{checkpoints}/{kind}/checkpoint-3")
        trainer.save_model()


def _look_at_shards(name, out):
    """Models by name are sharded before training, and a read by one process alone is an error and no hang."""
    trainer = of_trl("DPO", name, out, {}, given=lambda: {"ref_model": name})
    for model in (trainer.model, trainer.ref_model):
        held = sum(shard_of(weight.source.leaf).numel() for weight in model.parameters())
        assert abs(held / model.num_parameters() - 1 / 2) < 0.01
    try:
        trainer.model.lm_head.weight.sum() if trainer.is_world_process_zero() else trainer.save_model()
    except fz.MismatchError as error:
        print(error, flush=True)
    trainer.end()


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    gc.freeze()  # the Trainer collects garbage at each start
    {"compare": _compare_all, "resumable": _train_resumable, "shards": _look_at_shards}[sys.argv[1]](*sys.argv[2:])
