"""A rank keeps a tree's table from call to call, and must never use it for another tree."""

import pytest
import torch
from torch import nn

import fzero as fz


def test_the_sharded_leaf_of_a_tree_may_change_places(mesh):
    w, const = fz.shard((torch.ones(3), torch.arange(3.0)), fz.P("data"), mesh)
    evaluate = fz.evaluate(lambda w, x, a, b: ((w * a).sum() - (w * b).sum()).expand(len(x)))
    assert evaluate(w, torch.ones(1), const, 2.0).tolist() == [-3.0]
    assert evaluate(w, torch.ones(1), 2.0, const).tolist() == [3.0]


@pytest.mark.float32
def test_a_change_of_name_dtype_mark_or_precision_takes_effect(mesh):
    def dtype_seen(leaf, name="w", precision=None):
        evaluate = fz.evaluate(lambda p, x: str(p[name].dtype), precision=precision)
        return evaluate(fz.shard({name: leaf, "kept": torch.ones(3)}, fz.P("data"), mesh), torch.ones(1))

    keeping = fz.Precision("bf16", keep_fp32="kept*")
    assert dtype_seen(torch.ones(3), precision=keeping) == "torch.bfloat16"
    assert dtype_seen(torch.ones(3), "kept too", keeping) == "torch.float32"
    assert dtype_seen(nn.Buffer(torch.ones(3)), precision=keeping) == "torch.float32"
    assert dtype_seen(torch.ones(3, dtype=torch.int32), precision=keeping) == "torch.int32"
    assert dtype_seen(torch.ones(3), precision="fp16") == "torch.float16"
    assert dtype_seen(torch.ones(3)) == "torch.float32"
