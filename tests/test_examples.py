import contextlib
import csv
import os
import re
import subprocess
import time

import psutil
import pytest
import torch

import fzero as fz
from tests.support.hub import tiny
from tests.support.processes import ROOT, command_for, output_of, python, survivors


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, None) for name in ("diffusion_experts", "reward_model", "tensor_parallel")),
        *((name, 2) for name in ("diffusion_experts", "reward_model")),
    ],
)
def test_an_example_learns_with_the_unsharded_gradient(name, ranks, tmp_path):
    output = output_of(python(ROOT / f"examples/{name}.py", "--steps=40", ranks=ranks, cwd=tmp_path))
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert min(losses[-3:]) < 0.7 * losses[0]
    assert float(output.split()[-1]) < 1e-5


@pytest.mark.long
@pytest.mark.parametrize(("lora", "launched"), [(False, False), (True, False), (False, True)])
def test_distilgpt2_is_killed_resumed_and_exported_and_follows_plain_pytorch(tmp_path, lora, launched, online):
    from transformers import AutoModelForCausalLM

    from examples import finetune

    name = "distilbert/distilgpt2"
    command = [ROOT / "examples/finetune.py", "--model", name, "--out", tmp_path, "--steps=4", "--save-every=2"]
    killed = python(*command, *["--lora"] * lora, "--ranks=2", "--die-after=3", ranks=2 if launched else None)
    resumed = output_of(python(*command, *["--lora"] * lora, "--ranks=3", ranks=3 if launched else None))
    assert killed.returncode == (1 if launched else -9) and float(resumed.split()[-1]) < 1e-3

    torch.set_default_dtype(torch.float32)
    model = AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(0)
    model = (finetune.with_lora(model) if lora else model).eval()
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, expected = torch.optim.AdamW(groups, 1e-3 if lora else 1e-4), []
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 4)
    for batch in finetune.batches_of(name, None, 4):
        assert len(batch["attention_mask"].sum(1).unique()) > 2
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        expected.append(loss.item())
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", killed.stdout + resumed)]
    print(
        "largest difference of a loss:",
        max(abs(a - b) for a, b in zip(losses, expected[:3] + expected[2:], strict=True)),
    )
    assert losses == pytest.approx(expected[:3] + expected[2:], abs=1e-4)


PRETRAIN = ROOT / "examples/pretrain.py"


def test_pretrain_has_at_most_15_lines_of_plumbing():
    assert 0 < PRETRAIN.read_text().count("# plumbing") <= 15


def logged(folder, start):
    with contextlib.suppress(FileNotFoundError), open(folder / f"log-from-{start}.csv") as file:
        return list(csv.DictReader(file))
    return []


def column(rows, name):
    return [float(row[name]) for row in rows if row[name]]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    output_of(python(PRETRAIN, folder := tmp_path_factory.mktemp("unbroken"), "--steps=24"))
    assert fz.Checkpoints(folder).steps == [24]
    return logged(folder, 0)


@pytest.mark.long
@pytest.mark.parametrize("ranks", [None, 2], ids=["every process of a plain script", "torchrun"])
def test_pretrain_saves_at_sigterm_and_resumes_on_another_number_of_ranks(tmp_path, unbroken, ranks):
    command = command_for(PRETRAIN, tmp_path, "--steps=24", ranks=ranks)
    with subprocess.Popen(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}) as job:
        while len(logged(tmp_path, 0)) < 5 and job.poll() is None:
            time.sleep(0.01)
        processes = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        for process in processes[: 1 if ranks else None]:  # torchrun passes it on to each rank's process group
            process.terminate()
    assert (ranks or job.returncode == 0) and not survivors([process.pid for process in processes])
    stopped = len(logged(tmp_path, 0))
    assert fz.Checkpoints(tmp_path).steps == [stopped] and 5 <= stopped < 24

    output_of(python(PRETRAIN, tmp_path, "--steps=24", ranks=3))
    rows = logged(tmp_path, 0) + logged(tmp_path, stopped)
    assert [column(rows, name) for name in ("step", "lr")] == [column(unbroken, name) for name in ("step", "lr")]
    for name in ("loss", "validation_loss"):  # bf16 rounds otherwise on other ranks
        assert column(rows, name) == pytest.approx(column(unbroken, name), abs=0.02)
    assert column(rows, "validation_loss")[-1] < 0.7 * column(rows, "loss")[0]
    assert fz.Checkpoints(tmp_path).steps == [stopped, 24]


@pytest.mark.long
def test_grpos_update_is_that_of_plain_pytorch_on_unpadded_answers(mesh):
    from examples import grpo

    model = tiny("gpt2").double().eval()
    prompts, answers = [[3, 4, 5], [6], [7, 8], [9]], [[1, 0], [2, 3, 4], [0], [5, 6, 0]]
    old, reference, advantages = -3 + torch.randn(4, 3) / 3, -3 + torch.randn(4, 3), torch.randn(4)
    terms = []
    for prompt, answer, *row in zip(prompts, answers, old, reference, advantages, strict=True):
        chances = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].softmax(1)
        for place, token in enumerate(answer):
            ratio, to_reference = (
                chances[place, token] / row[0][place].exp(),
                row[1][place].exp() / chances[place, token],
            )
            clipped = ratio.clamp(max=1.2) if row[2] > 0 else ratio.clamp(min=0.8)
            terms.append(0.04 * (to_reference - to_reference.log() - 1) - clipped * row[2])
    torch.stack(terms).mean().backward()

    prompt = torch.tensor([[0] * (3 - len(each)) + each for each in prompts])
    batch = {"prompt": prompt, "prompt_mask": (prompt > 0).long(), "old": old, "reference": reference}
    batch["answer"] = torch.tensor([each + [0] * (3 - len(each)) for each in answers])
    batch |= {"answer_mask": torch.arange(3) < torch.tensor([[2], [3], [1], [3]]), "advantage": advantages}
    params, apply = fz.functional(model)
    trainer = fz.zero(lambda p, b: grpo.objective(grpo.log_probabilities(apply.bind(p), b), b), fz.optim.sgd(), mesh)
    grads = fz.unshard(trainer.gradients(trainer.init(params), batch)[2])
    for name, weight in model.named_parameters():
        torch.testing.assert_close(grads[name], weight.grad)


@pytest.mark.long
def test_grpo_raises_distilgpt2s_reward(online):
    output = output_of(python(ROOT / "examples/grpo.py", "--model=distilbert/distilgpt2", "--steps=5"))
    rewards = [float(reward) for reward in re.findall(r"reward (\S+)", output)]
    assert len(rewards) == 5 and sum(rewards[-2:]) > 1.2 * sum(rewards[:2])


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_the_trl_example_learns_and_resumes_as_one_process(tmp_path, online):
    def held_out_losses(steps, ranks):
        command = ROOT / "examples/trl_sft.py", "--lora", "--out", tmp_path, f"--steps={steps}"
        output = output_of(python(*command, ranks=ranks, env={"CI": "1"}))  # with CI, TRL sends no telemetry
        return [float(loss) for loss in re.findall(r"'eval_loss': '?([\d.]+)", output)]

    first, second = held_out_losses(4, ranks=2), held_out_losses(6, ranks=None)
    assert first[-1] < first[0] - 0.05 and second[0] == pytest.approx(first[-1], abs=2e-3)
    assert (tmp_path / "adapter_model.safetensors").exists()
