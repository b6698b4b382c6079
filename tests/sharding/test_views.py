"""Text and HTML views are short, and their pictures are true."""

import re
from xml.etree import ElementTree

import torch
from hypothesis import given
from hypothesis import strategies as st

import fzero as fz
from fzero.demo.gpt import GPT
from fzero.testing import strategies as published
from tests.support import strategies
from tests.support.meshes import shared_mesh

SVG = "{http://www.w3.org/2000/svg}"


@given(st.data(), strategies.mesh_shapes, st.tuples(st.integers(1, 7), st.integers(1, 7)))
def test_the_picture_shows_each_element_on_the_ranks_that_hold_it(data, axes, shape):
    mesh, whole = shared_mesh(**axes), torch.arange(shape[0] * shape[1]).view(shape)
    leaf = fz.shard(whole, spec := data.draw(published.specs(whole, axes)), mesh)
    has = fz.shard_map(lambda x: torch.isin(whole, x)[None], mesh, in_specs=spec, out_specs=fz.P(tuple(axes)))(leaf)
    picture, drawn = ElementTree.fromstring(leaf._repr_html_()).find(f"{SVG}svg"), torch.zeros(has.shape, dtype=bool)
    across, down = (float(picture.get(side)) / n for side, n in (("width", shape[1]), ("height", shape[0])))
    for block in picture:
        x, y, width, height = (float(block[1].get(name)) for name in ("x", "y", "width", "height"))
        for first, last in re.findall(r"(\d+)-?(\d*)", block[0].text):
            rows, columns = (
                slice(round(y / down), round((y + height) / down)),
                slice(round(x / across), round((x + width) / across)),
            )
            drawn[int(first) : int(last or first) + 1, rows, columns] = True
    assert torch.equal(drawn, fz.unshard(has))


@given(st.data(), strategies.mesh_shapes, published.pytrees())
def test_any_tree_has_well_formed_views(data, axes, tree):
    sharded = fz.shard(tree, data.draw(published.specs(tree, axes)), shared_mesh(**axes))
    for each in (tree, sharded, {"<b>": sharded, "none": None, "text": "a & b"}):
        rows = ElementTree.fromstring(fz.show(each)._repr_html_()).findall("table/tbody/tr")
        assert len(rows) == len(str(fz.show(each)).splitlines()) - 2 > 0


def test_a_deep_models_views_are_short_and_survive_the_mesh():
    with fz.Mesh(data=2, device="cpu") as mesh:
        params, _ = fz.functional(GPT(8, 4, 8, 40, heads=2))
        trainer = fz.zero(print, fz.optim.adamw(), mesh)
        state = trainer.init(params)
        assert [row[-2].text for row in ElementTree.fromstring(mesh._repr_html_()).iterfind("table/tbody/tr")] == [
            "cpu"
        ] * 2
    size = sum(leaf.numel() for leaf in params.values())
    assert f"485 leaves with {size:,} elements on Mesh(data=2) (closed): 140 kB a rank" in repr(state)
    assert len(repr(state)) < 250 and repr(trainer) == "Trainer(print, stage=3, Mesh(data=2) (closed))"
    assert "blocks.*.qkv.weight (x40)" in state._repr_html_() and state._repr_html_().count("<svg") == 17
    assert str(fz.show(state)).endswith("more leaves are not shown.")
