"""DistilGPT2's real weights, from a JAX process to two torch ones that were started separately."""

import pickle
import re
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from examples import weight_sync as example
from tests.examples.weight_sync_rank import digest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def model():
    from transformers import GPT2LMHeadModel

    try:
        example.checkpoint()
        return GPT2LMHeadModel.from_pretrained(example.MODEL, dtype=torch.float32).eval()
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def reports(model):
    """The trainer's, then each server's."""
    if sys.platform != "linux":
        pytest.skip("peak memory is read from Linux's /proc")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        assert example.start_ranks("-m", "tests.examples.weight_sync_rank", folder) == 0
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(3)]


@pytest.fixture(scope="module")
def updates(model, reports):
    """The whole weights that each update must deliver: the checkpoint's, then the trainer's."""
    first = {key: each.detach().bfloat16() for key, each in model.named_parameters()}
    second = {
        key: torch.tensor(bits).view(torch.bfloat16).view(first[key].shape)
        for key, bits in reports[0]["bits"].items()
    }
    assert not any(torch.equal(first[key], second[key]) for key in first)
    return first, second


def half(key, whole, server):
    if "c_attn" in key:
        return whole.unflatten(-1, (3, -1)).chunk(2, -1)[server]
    if "c_fc" in key:
        return whole.chunk(2, -1)[server]
    return whole.chunk(2)[server] if key.endswith(("wte.weight", "c_proj.weight")) else whole


def test_the_weights_arrive_bit_for_bit(reports, updates):
    for server, report in enumerate(reports[1:]):
        for found, weights in zip(report["digests"], updates, strict=True):
            assert found == {key: digest(half(key, w, server)) for key, w in weights.items()}


def test_the_logits_match_those_of_transformers(model, reports, updates):
    for update, weights in enumerate(updates):
        widened = {key: each.float() for key, each in weights.items()}
        with torch.no_grad():
            outputs = torch.func.functional_call(model, widened, torch.tensor([example.PROMPT]))
        for report in reports[1:]:
            logits = torch.from_numpy(report["logits"][update])
            torch.testing.assert_close(logits, outputs.logits[0], rtol=1e-5, atol=1e-4)


def test_no_process_grows_by_more_than_64_mib(reports):
    assert max(growth for report in reports for growth in report["growth"]) <= 64 << 20


@pytest.mark.soak
def test_the_script(model, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["weight_sync.py", "--updates", "1"])
    with pytest.raises(SystemExit, match=r"^0$"):
        example.main()
    with torch.no_grad():
        token = model(torch.tensor([example.PROMPT])).logits[0, -1].argmax()
    assert re.search(rf"update 0: 158 MiB over \w+ .* next token {token},", capfd.readouterr().out)
