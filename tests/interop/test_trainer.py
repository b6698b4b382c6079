"""fz.with_zero against the stock trainers: under DDP on two ranks, and as one process."""

import copy
import json
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

import fzero as fz
from tests.support import trainers
from tests.support.hub import assert_same_folder, tiny
from tests.support.processes import ROOT, output_of, python
from tests.support.trainers import ADAMW, CASES, SGD, assert_close, logs_of, of_trl, outcome, plain, weights_of

pytestmark = pytest.mark.float32
long = pytest.mark.long

AUTO = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}}
WARMUP = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": WARMUP | {"warmup_type": "linear"}}}


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return trainers.save_tiny_llama(tmp_path_factory.mktemp("llama"))


def launched(*arguments, ranks=2):
    return output_of(python("-m", "tests.support.trainers", *arguments, ranks=ranks, cwd=ROOT))


@pytest.mark.parametrize("case", [pytest.param(case, marks=[long] * (case != "sgd")) for case in CASES])
def test_one_process_equals_the_stock_trainer(case, name, tmp_path):
    trainers.compare(case, name, tmp_path)


@long
@pytest.mark.parametrize("of_trl", [False, True])
def test_two_ranks_equal_the_stock_trainer_under_ddp(of_trl, name, tmp_path):
    # DDP itself cannot follow a weight that is frozen in mid-run.
    cases = [
        case for case in CASES if case.startswith(("sft", "dpo", "kto", "reward")) == of_trl and case != "freezing"
    ]
    output = launched("compare", name, tmp_path, *cases)
    print(output)
    assert output.count("differs by") == 2 * len(cases)


@long
def test_a_config_with_hpz_on_four_ranks(name, tmp_path):
    assert launched("compare", name, tmp_path, "hpz", ranks=4).count("differs by") == 4


@long
def test_a_run_resumes_on_other_numbers_of_ranks(name, tmp_path):
    launched("resumable", name, tmp_path / "2")
    launched("resumable", name, tmp_path / "3", tmp_path / "2", ranks=3)
    for kind, file in [("plain", "model.safetensors"), ("DPO", "adapter_model.safetensors")]:
        stock = trainers.resumable(kind, name, tmp_path / "stock" / kind, None)
        stock.train()
        stock.save_model()
        alone = trainers.resumable(kind, name, tmp_path / "1" / kind, {"stage": 1})
        alone.train(tmp_path / "2" / kind / "checkpoint-3")
        alone.save_model()
        assert [row["loss"] for row in logs_of(alone)[:5]] == pytest.approx(
            [row["loss"] for row in logs_of(stock)[:5]], abs=1e-5
        )
        for ranks in "123":
            assert_close(load_file(tmp_path / ranks / kind / file), load_file(tmp_path / "stock" / kind / file))
    saved = fz.load(tmp_path / "2/DPO/checkpoint-3/zero/state")["state"].params
    assert saved and all("lora_" in key for key in saved)


@long
def test_models_by_name_are_born_sharded_and_a_lone_read_is_an_error(name, tmp_path):
    assert "every process must read" in launched("shards", name, tmp_path)


@long
@pytest.mark.parametrize("options", [{"optim": "adafactor"}, {"lr_scheduler_type": "cosine", **ADAMW}], ids=str)
def test_a_resumed_run_has_the_unbroken_ones_dropout_and_schedule(options, name, tmp_path):
    def trainer(**more):
        options_ = {"save_strategy": "steps", "save_steps": 2, "neftune_noise_alpha": 5.0, "learning_rate": 0.01}
        return plain(
            name, tmp_path, {}, given=lambda model: {"callbacks": [trainers.Freezing]}, **options_ | options | more
        )

    unbroken = outcome(trainer())["weights"]
    assert_close(outcome(trainer(), resume_from_checkpoint=tmp_path / "checkpoint-2")["weights"], unbroken, 0)
    without_noise = outcome(trainer(neftune_noise_alpha=None, save_strategy="no"))["weights"]
    assert not torch.allclose(without_noise["model.norm.weight"], unbroken["model.norm.weight"], atol=1e-4)
    with pytest.warns(UserWarning, match="4 examples a step, and this run has 2"):
        trainer(gradient_accumulation_steps=1).train(tmp_path / "checkpoint-2")


@long
def test_another_engines_checkpoint_is_refused(name, tmp_path):
    plain(name, tmp_path, None, save_strategy="steps", max_steps=1).train()
    with pytest.raises(fz.CheckpointError, match=r"resume_from_checkpoint.*optimizer\.pt"):
        plain(name, tmp_path, {}).train(True)


@long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_model_writes_the_stock_trainers_files_over_an_earlier_model(dtype, name, tmp_path):
    def model():
        return hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)

    tokenizer = {"processing_class": hf.AutoTokenizer.from_pretrained(name)}
    model().save_pretrained(tmp_path / "ours")
    for folder, zero in [("theirs", None), ("ours", {})]:
        options = {"bf16": dtype == torch.bfloat16, "given": lambda model: tokenizer, **SGD}
        trainer = plain(name, tmp_path / folder, zero, model=model(), **options)
        trainer.train()
        trainer.save_model()
        (tmp_path / folder / "training_args.bin").unlink()
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs", 1e-5 if dtype == torch.float32 else 2e-2)


@long
@pytest.mark.parametrize("blocks", [{}, OPTIMIZER, SCHEDULER, OPTIMIZER | SCHEDULER], ids=lambda x: "+".join(x))
def test_a_configs_auto_values_come_from_the_arguments_and_the_data(blocks, name, tmp_path):
    """Two epochs are 6 steps, half of them warm-up. DeepSpeed gives its first rate twice, and decays all weights."""
    options = ADAMW | {"max_steps": -1, "num_train_epochs": 2, "warmup_steps": 0.5}
    (tmp_path / "ds.json").write_text(json.dumps(AUTO | blocks))
    stock = plain(name, tmp_path, None, **options)
    if "optimizer" in blocks:
        stock.optimizer = torch.optim.AdamW(stock.model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    if "scheduler" in blocks:
        shares = [0, 0, 1 / 3, 2 / 3, 1, 2 / 3, 1 / 3]
        stock.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(stock.create_optimizer(), shares.__getitem__)
    expected = outcome(stock)
    options |= {"save_strategy": "steps", "save_steps": 4}
    assert_close(outcome(plain(name, tmp_path, tmp_path / "ds.json", **options)), expected)
    resumed = plain(name, tmp_path, AUTO | blocks, **options)
    assert_close(outcome(resumed, resume_from_checkpoint=tmp_path / "checkpoint-4")["weights"], expected["weights"])


@long
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_bf16_computes_in_bf16_and_stays_near_the_stock_trainer(kind, name, tmp_path):
    theirs, seen = outcome(of_trl(kind, name, tmp_path, None, bf16=True, optim="sgd", learning_rate=0.03)), set()
    trainer = of_trl(kind, name, tmp_path, AUTO, bf16=True, optim="sgd", learning_rate=0.03)
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: seen.add(out.dtype))
    ours = outcome(trainer)
    assert seen == {torch.bfloat16}
    assert_close(ours["weights"], theirs["weights"], 2e-3)


@long
def test_an_overflow_in_fp16_holds_the_scheduler_back(name, tmp_path):
    trainer = plain(name, tmp_path, {"precision": fz.Precision("fp16", loss_scale=2.0**19)}, **SGD, max_steps=10)
    trainer.train()
    skipped = sum(not torch.tensor(row["grad_norm"]).isfinite() for row in logs_of(trainer)[:10])
    assert 0 < skipped < 10 and trainer.lr_scheduler.last_epoch == 10 - skipped


@long
def test_full_eval_and_predict_need_no_training(name, tmp_path):
    ours, theirs, exact = (
        plain(name, tmp_path, zero, bf16_full_eval=half).predict(trainers.examples(5))
        for zero, half in [({}, True), (None, True), (None, False)]
    )
    assert_close(ours.predictions, theirs.predictions, 5e-2)
    assert abs(ours.predictions - exact.predictions).max() > 1e-3


class Recurrent(nn.Module):
    """No model of transformers. It has buffers, and holds weak references to its weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.rnn = nn.Embedding(19, 4), nn.BatchNorm1d(4), nn.LSTM(4, 19)

    def forward(self, input_ids, labels, attention_mask):
        logits = self.rnn(self.norm(self.embed(input_ids).mT).permute(2, 0, 1))[0].permute(1, 2, 0)
        return {"loss": nn.functional.cross_entropy(logits, labels)}


@long
def test_any_module_an_iterable_data_set_and_a_second_call_of_train(name, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(trainers.examples(9))

    results = []
    for folder, zero in [("theirs", None), ("ours", {})]:
        given = {"train_dataset": Stream()}
        trainer = plain(name, tmp_path / folder, zero, model=Recurrent(), given=lambda model: given, **ADAMW)  # noqa: B023
        trainer.train()
        results.append(outcome(trainer))
        trainer.save_model()
    assert_close(*results)
    assert_close(*(load_file(tmp_path / folder / "model.safetensors") for folder in ("ours", "theirs")))


@long
def test_model_init_a_plain_trainers_name_and_a_subclass_of_the_result(name, tmp_path):
    class Mine(fz.with_zero(hf.Trainer), trainers.OwnStep):
        def training_step(self, model, inputs, num_items_in_batch=None):
            return super().training_step(model, inputs | {"use_cache": False}, num_items_in_batch)

    expected = outcome(plain(name, tmp_path, None, cls=trainers.OwnStep, **SGD))
    assert_close(outcome(plain(name, tmp_path, {}, cls=Mine, model=name, **SGD)), expected)
    trainer = plain(name, tmp_path, {}, cls=trainers.OwnStep, **SGD)
    trainer.model_init = lambda: hf.AutoModelForCausalLM.from_pretrained(name)
    trainer.train()
    trainer.train()
    assert_close(weights_of(trainer), expected["weights"])


@long
@pytest.mark.parametrize("stage", [2, 3])
def test_the_scripts_own_model_is_trained_and_usable(stage, name, tmp_path):
    stock, trainer = (of_trl("SFT", name, tmp_path, zero, lora=True, **SGD) for zero in (None, {"stage": stage}))
    prompt = torch.tensor([[3, 4, 5]])
    for each in (stock, trainer):
        torch.manual_seed(0)
        each.train()
        each.model.eval()
    assert torch.equal(*(each.model.generate(prompt, max_new_tokens=4) for each in (stock, trainer)))
    if stage == 3:
        with pytest.raises(fz.UsageError, match=r"trainer\.save_model"):
            trainer.model.get_base_model().save_pretrained(tmp_path / "refused")
        assert trainer.unshard_model() is trainer.model
    assert {type(weight) for weight in trainer.model.parameters()} == {nn.Parameter}
    for folder, each in [("theirs", stock), ("ours", trainer)]:
        each.model.merge_and_unload().save_pretrained(tmp_path / folder)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs", 1e-5)


@long
def test_a_sharded_model_may_grow_its_vocabulary_and_take_dora(name, tmp_path):
    import peft

    def trained(zero):
        model = of_trl("SFT", name, tmp_path, zero).model
        torch.manual_seed(0)
        model.resize_token_embeddings(22)
        config = peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj"], modules_to_save=["norm"])
        return outcome(plain(name, tmp_path, zero, model=peft.get_peft_model(model, config), **SGD))

    assert_close(trained({}), trained(None))


@long
def test_a_model_of_the_scripts_own_is_evaluated_as_itself(name, tmp_path):
    class EvaluatesTheFirstWeights(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            self.first = copy.deepcopy(model)

        def on_step_end(self, args, state, control, model, **kwargs):
            trainer.model = self.first
            losses.append(trainer.evaluate()["eval_loss"])
            trainer.model = model

    trainer = plain(name, tmp_path, {}, given=lambda model: {"callbacks": [EvaluatesTheFirstWeights]}, **SGD)
    losses = [trainer.evaluate()["eval_loss"]]
    trainer.train()
    assert losses == pytest.approx([losses[0]] * 5) and trainer.evaluate()["eval_loss"] != pytest.approx(losses[0])


@long
def test_a_class_of_another_library_keeps_its_attributes_and_its_groups_keys(name, tmp_path):
    class Signs(torch.optim.Optimizer):
        def __init__(self, params, lr, sharpness):
            super().__init__(params, {"lr": lr})
            self.sharpness = sharpness

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for weight in group["params"]:
                    weight -= group["lr"] * group.get("boost", 1) * (self.sharpness * weight.grad).tanh()

    def given(model):
        first, *others = model.parameters()
        return {"optimizers": (Signs([{"params": [first], "boost": 3}, {"params": others}], 0.05, 4.0), None)}

    assert_close(*(outcome(plain(name, tmp_path, zero, given=given)) for zero in ({}, None)))


@long
def test_a_mixture_of_experts_by_name_with_its_routers_loss(name, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "experts")
    hf.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "experts")
    options = SGD | {"router_aux_loss_coef": 0.1, "activation_checkpointing_kwargs": {"selective": True}}
    runs = [of_trl("SFT", str(tmp_path / "experts"), tmp_path, zero, **copy.deepcopy(options)) for zero in ({}, None)]
    assert_close(*map(outcome, runs))


@pytest.mark.parametrize(
    ("zero", "arguments", "message"),
    [
        ({}, {"optim": "adamw_bnb_8bit"}, "optim: use one of"),
        ({}, {"save_on_each_node": True, "debug": "underflow_overflow"}, "debug: .*\n.*save_on_each_node"),
        ({}, {"torch_compile_mode": "max-autotune"}, "torch_compile_mode"),
        ({"stge": 2}, {}, "Did you mean stage"),
        ({"stage": 4}, {}, "stage must be"),
        ({"optimizer": fz.optim.sgd()}, {}, "optimizer: give the Trainer"),
        ({"microbatches": 3}, {}, "microbatches and gradient_accumulation_steps"),
        ({"clip_norm": 2.0}, {}, "clip_norm and max_grad_norm"),
        ({"precision": "fp16"}, {"bf16": True}, "precision and bf16"),
        (3, {}, "zero must be"),
        ("missing.json", {}, "cannot be read"),
        ({"train_micro_batch_size_per_gpu": 8}, {}, "is 8, but per_device_train_batch_size is 2"),
        ({"train_batch_size": 8}, {}, "train_batch_size is 8"),
        ({"bf16": {"enabled": False}}, {"bf16": True}, "bf16.enabled is False, but bf16 is True"),
        ({"optimizer": {"type": "AdamW"}}, {}, "weight_decay is 0.0, but weight_decay is 0.1"),
        (OPTIMIZER, {"optim": "sgd"}, "so optim would have no effect"),
        (SCHEDULER, {"lr_scheduler_type": "cosine"}, "so lr_scheduler_type would have no effect"),
        pytest.param({}, {"deepspeed": AUTO}, "deepspeed: .*zero=", marks=long),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(zero, arguments, message, name, tmp_path):
    if "deepspeed" in arguments:
        pytest.importorskip("deepspeed")
    with pytest.raises(fz.UsageError, match=message):
        try:
            plain(name, tmp_path, zero, model=Recurrent(), **arguments)
        finally:
            hf.integrations.deepspeed.unset_hf_deepspeed_config()


@long
def test_what_shows_only_in_training_is_refused_too(name, tmp_path):
    import schedulefree

    class Twice(hf.Trainer):
        def training_step(self, *args):
            return super().training_step(*args) + super().training_step(*args)

    class ReadsGradients(hf.Trainer):
        def training_step(self, model, *args):
            return super().training_step(model, *args) * model.lm_head.weight.grad.isfinite().all()

    def optimizers(make):
        return {"given": lambda model: {"optimizers": (make([*model.parameters()]), None)}}

    def closing_over(model):
        return {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.mean() + model.lm_head.weight.sum()}

    for zero, options, message in [
        ({}, {"cls": Twice}, "backward more than once"),
        ({}, {"cls": ReadsGradients}, "ReadsGradients.training_step uses gradients"),
        ({}, {"given": closing_over}, "use the method's own `model`"),
        ({}, optimizers(lambda params: torch.optim.SGD([*params, nn.Parameter(torch.ones(1))])), "not the model's"),
        ({}, optimizers(schedulefree.AdamWScheduleFree), "AdamWScheduleFree"),
        (OPTIMIZER, optimizers(torch.optim.SGD), "The config has an optimizer"),
        (SCHEDULER, {"given": trainers.one_cycle}, "The config has a scheduler"),
    ]:
        with pytest.raises(fz.Error, match=message):
            plain(name, tmp_path, zero, **options).train()


@long
def test_what_trl_cannot_do_sharded_is_refused(name, tmp_path):
    import trl

    with pytest.raises(fz.UsageError, match="activation_offloading"):
        of_trl("SFT", name, tmp_path, {}, activation_offloading=True)
    with pytest.raises(fz.UsageError, match="quantization_config"):
        of_trl("SFT", name, tmp_path, {}, given=lambda: {"quantization_config": hf.BitsAndBytesConfig()})
    with pytest.raises(fz.UsageError, match="not its GRPOTrainer"):
        fz.with_zero(trl.GRPOTrainer)
    assert trl.trainer.sft_trainer.create_model_from_path is trl.trainer.utils.create_model_from_path


def test_other_classes_and_versions_are_refused(monkeypatch):
    trainer_class = hf.Trainer
    with pytest.raises(fz.UsageError, match="takes transformers' Trainer class"):
        fz.with_zero(nn.Linear)
    with monkeypatch.context() as patch:
        patch.setattr(trainer_class, "_save", lambda self, folder: None)
        with pytest.raises(fz.UsageError, match=r"has changed Trainer\._save"):
            fz.with_zero(trainer_class)
    for version in ("5.26.3", "6.0.0.dev0"):
        monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
        with pytest.raises(fz.UsageError, match=rf"transformers is {version}: pip install"):
            fz.with_zero(trainer_class)


@long
def test_importing_fzero_imports_none_of_hugging_faces_libraries():
    program = "import sys, fzero; print({'transformers', 'trl', 'accelerate', 'peft'} & set(sys.modules))"
    assert output_of(python("-c", program)).strip() == "set()"
