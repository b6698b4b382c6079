"""Small runs of transformers' Trainer and of TRL's, as they are and with fz.with_zero.

`python -m tests.support.trainers FOLDER CASE...` compares them, and is what torchrun runs.
"""

import os
import sys
from pathlib import Path

import torch
import transformers as hf

import fzero as fz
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


def of_trl(kind, name, out, zero, *, lora=False, given=lambda: {}, **arguments):
    """One of TRL's trainers, for a model by name: the stock one if `zero` is None."""
    import datasets
    import peft
    import trl

    def dataset(count, seed):
        columns = ["text"] if kind == "SFT" else ["prompt", "chosen", "rejected"]
        data = {column: texts(count, seed + index) for index, column in enumerate(columns)}
        return datasets.Dataset.from_dict(data)

    datasets.disable_progress_bars()
    options = {"model": name, "train_dataset": dataset(11, 0), "eval_dataset": dataset(5, 10)}
    options["args"] = getattr(trl, f"{kind}Config")(out, pad_to_multiple_of=None, **COMMON | arguments)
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


class Freezing(hf.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        model.model.norm.weight.requires_grad_(state.global_step >= 2)


class EditingGradients(hf.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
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
    options = {"predict_with_generate": True, "generation_max_length": 6, "label_smoothing_factor": 0.1}
    return plain(name, out, zero, cls=hf.Seq2SeqTrainer, model=model, given=lambda model: metrics, **options, **SGD)


def _plain(**options):
    return lambda name, out, zero: plain(name, out, zero, **options)


def _trl(kind, **options):
    return lambda name, out, zero: of_trl(kind, name, out, zero, **options)


def _with(**options):
    return lambda model: options


# Each case: the options for zero=, and a function that makes the trainer.
CASES = {
    "sgd": ({}, _plain(**SGD, optim_args="momentum=0.9", given=_with(compute_metrics=accuracy))),
    "adamw": ({"stage": 2}, _plain(**ADAMW, lr_scheduler_type="cosine", activation_checkpointing=True)),
    "stage_0": ({"stage": 0}, _plain(**SGD, max_grad_norm=0, average_tokens_across_devices=False)),
    "offload": ({"stage": 1, "offload": "cpu"}, _plain(**ADAMW, eval_strategy="steps", eval_on_start=True)),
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
    "seq2seq": ({}, generating),
    "sft": ({}, _trl("SFT", **SGD)),
    "sft_adamw": ({"stage": 2}, _trl("SFT", **ADAMW, packing=True, max_length=12, loss_type="dft")),
    "sft_lora": ({}, _trl("SFT", **SGD, lora=True, activation_checkpointing_kwargs={"use_reentrant": True})),
    "dpo": ({}, _trl("DPO", **SGD)),
    "dpo_adamw": ({"stage": 2}, _trl("DPO", **ADAMW, sync_ref_model=True, ref_model_sync_steps=2)),
    "dpo_lora": ({}, _trl("DPO", **SGD, lora=True)),
    "dpo_precomputed": ({"stage": 1}, _trl("DPO", **SGD, precompute_ref_log_probs=True)),
    "reward": ({}, _trl("Reward", **SGD)),
    "reward_adamw": ({"stage": 1}, _trl("Reward", **ADAMW, center_rewards_coefficient=0.1)),
    "reward_lora": ({}, _trl("Reward", **SGD, lora=True)),
}  # fmt: skip


def compare(case, name, out):
    """Check that a case has the stock trainer's weights and logs. Return the largest difference of a weight."""
    zero, make = CASES[case]
    theirs, ours = (outcome(make(name, out, each)) for each in (None, zero))
    assert_close(ours, theirs)
    return max((ours["weights"][key] - x).abs().max().item() for key, x in theirs["weights"].items())


if __name__ == "__main__":
    for case in sys.argv[2:]:
        difference = compare(case, sys.argv[1], Path(sys.argv[1]).parent / "out")
        print(f"{case} differs by {difference:.1e}", flush=True)
