import re

import pytest
import torch

from tests.support.processes import ROOT, output_of, python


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
def test_distilgpt2_is_killed_resumed_and_exported_and_follows_plain_pytorch(tmp_path, lora, launched):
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
