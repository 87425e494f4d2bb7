"""Steps and comparisons that the tests of Hugging Face's models share."""

import contextlib
import copy
import io
import json

import safetensors.torch
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from ckpt.tools.main import main
from tests.support.states import mesh_of

TOKENS = torch.arange(3, 19).view(2, 8)


def on_meta(model_class, config):
    with torch.device("meta"):
        return model_class(copy.deepcopy(config)).eval()


def sharded(model):
    """By FSDP2, with a group for each layer. FSDP2 takes no scalar, so those stay whole."""
    options = {"mesh": mesh_of(), "ignored_params": {p for p in model.parameters() if not p.ndim}}
    for module in reversed(list(model.modules())):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, **options)
    return fully_shard(model, **options)


def with_garbage(model):
    """What `to_empty` gives, with memory that is sure to be wrong, and tied as it was."""
    tied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tied.setdefault(id(parameter), []).append(name)
    model.to_empty(device="cpu")
    for first, *others in tied.values():
        for name in others:
            owner, _, attribute = name.rpartition(".")
            nn.Module.__setattr__(model.get_submodule(owner), attribute, model.get_parameter(first))
    for tensor in (*model.parameters(), *model.buffers()):
        (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().fill_(77)
    return model


def empty_like(model, wrap=lambda model: model):
    return with_garbage(wrap(on_meta(type(model), model.config)))


def tensors_of(model):
    """Whole parameters and buffers, also those that are not persistent."""
    named = (*model.state_dict().items(), *model.named_buffers(remove_duplicate=False))
    return {name: tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for name, tensor in named}


def files_of(folder, pattern="*.safetensors"):
    return {name: t for file in folder.glob(pattern) for name, t in safetensors.torch.load_file(file).items()}


def config_of(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys(), sorted(actual.keys() ^ expected.keys())[:8]
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, equal_nan=True)


def export(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as complaints:
        assert main(["export", *map(str, arguments)]) == 0, complaints.getvalue()


@torch.no_grad()
def logits(model):
    seq2seq = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=TOKENS, **seq2seq).logits
