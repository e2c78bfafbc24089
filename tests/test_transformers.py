"""The real transformers loads real mounts, and computes what the live model did."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import CASES, SAMPLE, base_option, facts

WITH_LOGITS = sorted(path.parent for path in CASES.glob("*/logits.safetensors"))


def assert_gives_the_logits(folder, case):
    model_class = getattr(transformers, facts(case)["hf_class"])
    config = transformers.AutoConfig.from_pretrained(folder)
    # A size that the config lacks defaults to a full-size model's, which would exhaust the memory.
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 10_000_000
    model, report = model_class.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    answer = load_file(case / "logits.safetensors")
    with torch.no_grad():
        logits = model(answer["input_ids"]).logits
    # Another processor sums in another order, and a folded weight may differ by a rounding.
    is_folded = any("lora_" in name for name in load_file(case / "expected.safetensors"))
    torch.testing.assert_close(logits, answer["logits"], rtol=0, atol=1e-2 if is_folded else 1e-5)


@pytest.mark.parametrize("case", WITH_LOGITS, ids=lambda case: case.name)
def test_mount_gives_the_live_models_logits(mount, case):
    assert_gives_the_logits(mount(case / "checkpoint", *base_option(case)), case)


def test_shards_and_their_index_load(mount):
    folder = mount(SAMPLE / "checkpoint", "--max-shard-size", "4KB")
    sizes = [sum(tensor.nbytes for tensor in load_file(path).values()) for path in folder.glob("*.safetensors")]
    assert len(sizes) >= 4 and max(sizes) <= 4000
    assert not (folder / "model.safetensors").exists()
    assert_gives_the_logits(folder, SAMPLE)


@pytest.mark.parametrize(
    ("name", "dtype"), [("auto", torch.bfloat16), ("master", torch.float32), ("fp16", torch.float16)]
)
def test_model_loads_in_the_served_dtype(mount, name, dtype):
    folder = mount(SAMPLE / "checkpoint", "--dtype", name)
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == dtype


def test_tokenizer_loads(mount):
    served, saved = map(
        transformers.AutoTokenizer.from_pretrained, (mount(SAMPLE / "checkpoint"), SAMPLE / "checkpoint")
    )
    assert served.get_vocab() == saved.get_vocab()
