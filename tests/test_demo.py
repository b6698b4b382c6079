import re

import pytest
import torch

import fzero as fz
from fzero.demo.__main__ import run
from fzero.demo.text import read_text
from tests.support.meshes import shared_mesh
from tests.support.processes import output_of, python

FRENCH = "Où est passé le garçon qui élevait des chèvres près de la forêt ? Il a déménagé à Orléans.\n" * 4
RUSSIAN = "Мальчик, который пас коз у леса, переехал в большой город и поступил в школу.\n" * 4  # noqa: RUF001
JAPANESE = "森の近くでヤギを飼っていた少年は、大きな町に引っ越して学校に入りました。\n" * 4


def check_report(output, share):
    losses = [float(loss) for loss in re.findall(r"step +\d+ +loss (\S+)", output)]
    held, whole = map(float, re.search(r"(\S+) MB a rank, against (\S+) MB", output).groups())
    assert losses[-1] < 0.9 * losses[0] and output.count("A sample:") == 1
    assert float(re.search(r"Final loss.*: (\S+)", output)[1]) == pytest.approx(losses[-1], rel=0.1)
    assert held / whole == pytest.approx(share, abs=0.02)
    assert float(output.split()[-1]) < 1e-5


@pytest.mark.long
def test_on_local_ranks_with_a_file(tmp_path):
    (tmp_path / "text").write_text(FRENCH, "utf-16")
    finished = python("-m", "fzero.demo", "--steps=8", "--ranks=3", "--text", tmp_path / "text", cwd=tmp_path)
    check_report(output_of(finished), share=1 / 3)
    assert "step/s" in finished.stderr


@pytest.mark.long
def test_under_torchrun(tmp_path):
    check_report(output_of(python("-m", "fzero.demo", "--steps=8", "--stage=0", ranks=2, cwd=tmp_path)), share=1)


@pytest.mark.long
def test_an_error_is_one_line(tmp_path):
    finished = python("-m", "fzero.demo", "--text", tmp_path / "missing.txt")
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1) and "missing.txt" in finished.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=repr)
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_encodings(tmp_path, text, encoding, newline):
    (tmp_path / "text").write_text(text, encoding, newline=newline)
    assert read_text(tmp_path / "text", 65) == text.rstrip("\n")


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "has 0 characters"), (b"short", "at least 65"), (bytes(range(256)) * 4, "not text")]
)
def test_files_that_cannot_be_learned(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(fz.UsageError, match=message):
        read_text(tmp_path / "text", 65)


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_quantised_communication_leaves_the_final_loss_within_one_percent():
    def final_loss(**options):
        return run(read_text(None, 65), shared_mesh(replica=2, data=2), stage=3, steps=400, hpz=True, **options)

    torch.set_default_dtype(torch.float32)
    exact, quantised = final_loss(), final_loss(quantize=fz.Quantize("int8", "int4"))
    print(f"final loss: {exact} exact, and {quantised} quantised")
    assert quantised == pytest.approx(exact, rel=0.01) and quantised != exact
