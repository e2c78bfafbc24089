"""Write further cases of FSDP1's state dicts and of DCP's Hugging Face writer. Run it as pytorch_cases.py."""

from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from pytorch_cases import (
    CHECKPOINT,
    PRETRAINED,
    SMALL,
    Case,
    Run,
    dcp_case,
    main,
    save_config,
    save_local,
    save_per_rank,
    torch_load,
    trainer_case,
)
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from transformers.modeling_outputs import CausalLMOutput

TINY = SMALL | {"hidden_size": 6, "head_dim": 2, "num_hidden_layers": 1, "vocab_size": 29}
TINY_TIED = TINY | {"tie_word_embeddings": True}


class ConvolutionalModel(nn.Module):
    """Its batch norm's statistics differ from rank to rank."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(TINY["vocab_size"], 5)
        self.layers = nn.ModuleList([nn.Sequential(nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5))])
        self.head = nn.Linear(5, TINY["vocab_size"], bias=False)
        self.register_buffer("offsets", torch.arange(3))

    def forward(self, input_ids: Tensor, use_cache: bool) -> CausalLMOutput:
        return CausalLMOutput(logits=self.head(self.layers[0](self.embed(input_ids).mT).mT))


def save_consolidated(run: Run) -> None:
    weights = get_model_state_dict(run.model)
    files = {name: 1 + name.startswith("model.layers") for name in weights}
    writer = dcp.HuggingFaceStorageWriter(str(CHECKPOINT), files, save_distributed=True, enable_consolidation=True)
    dcp.save(weights, storage_writer=writer)
    save_config(run)


local_case = partial(trainer_case, ranks=2, config=TINY, fsdp_version=1, save=partial(save_local, rng=False))

CASES = [
    local_case(
        name="fsdp1-local-w2-batch-norm",
        about="LOCAL_STATE_DICT with use_orig_params: 1-D buffers lie among 1-D slices; the answer has rank 0's.",
        model=ConvolutionalModel, base="", optimizer_saved=True,
    ),
    local_case(
        name="fsdp1-local-w2-batch-norm-flat",
        about="LOCAL_STATE_DICT with use_orig_params=False and buffers; the answer has rank 0's.",
        model=ConvolutionalModel, base="", optimizer_saved=True, orig_params=False,
    ),
    local_case(
        name="fsdp1-local-w3-tied",
        about="LOCAL_STATE_DICT with use_orig_params and a tied embedding.",
        ranks=3, config=TINY_TIED, optimizer_saved=True,
    ),
    local_case(
        name="fsdp1-local-w2-tied-flat",
        about="LOCAL_STATE_DICT with use_orig_params=False: a tied embedding is in the vector once.",
        config=TINY_TIED, optimizer_saved=True, orig_params=False,
    ),
    local_case(
        name="fsdp1-local-w3-flat-needs-base",
        about="use_orig_params=False with no optimizer: names and shapes come from base/, order from _metadata.",
        ranks=3, model_type="qwen2", config=TINY_TIED | {"num_hidden_layers": 2}, orig_params=False, base="weights",
    ),
    local_case(
        name="fsdp1-local-w2-no-shapes",
        about="LOCAL_STATE_DICT with neither an optimizer nor a base.",
        base="", refused="No file records the shapes of the parameters.",
    ),
    Case(
        name="torch-per-rank-w4-hsdp-sharded-tensor",
        about="ShardedTensors under HYBRID_SHARD: the sharding group is half of the world.",
        family="torch", ranks=4, replicas=2, config=TINY, fsdp_version=1, save=save_per_rank,
        peer=torch_load("model_rank0.pt"),
    ),
    dcp_case(
        name="dcp-w2-hf-writer-consolidated",
        about="HuggingFaceStorageWriter with consolidation: the pieces in sharded/, whole files above it.",
        ranks=2, config=TINY, save=save_consolidated, peer=PRETRAINED,
    ),
]  # fmt: skip

if __name__ == "__main__":
    main(CASES)
