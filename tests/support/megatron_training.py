"""Real megatron-core GPTModels that train on gloo ranks, and an account of their state that owes nothing to ckpt."""

import contextlib
import functools
import multiprocessing
import os
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

from tests.support.megatron_cpu import cuda_stand_ins
from tests.support.states import noise

RELEASE = os.environ.get("EXPECTED_MEGATRON", "0.16.1")
SEQUENCE, BATCH, MICROBATCHES = 8, 2, 2
_OFFLOADING = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 1.0,
    "use_precision_aware_optimizer": True,
    "pin_cpu_grads": False,
}


@dataclass(frozen=True)
class Layout:
    """The ranks that these leave over are data parallel."""

    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    ep: int = 1

    def enter(self):
        parallel_state.destroy_model_parallel()
        with cuda_stand_ins():
            parallel_state.initialize_model_parallel(self.tp, self.pp, self.vpp, expert_model_parallel_size=self.ep)
        return self


class MegatronJob:
    """A model with its optimizer and scheduler, built as Megatron's training loop does, in a layout already entered."""

    @cuda_stand_ins()
    def __init__(
        self,
        layout,
        seed,
        *,
        dtype=torch.bfloat16,
        distributed=True,
        overlap=False,
        algorithm="adam",
        frozen=(),
        offload=False,
        bucket_size=2000,
        **model,
    ):
        precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
        self.bare = build_chunks(layout, seed, **precision, **model)
        for parameter, (name, _, _) in _places(self.bare).items():
            parameter.requires_grad_(not name.startswith(frozen))
        config = self.bare[0].config
        wrapping = DistributedDataParallelConfig(
            use_distributed_optimizer=distributed,
            grad_reduce_in_fp32=dtype != torch.float16,
            overlap_grad_reduce=overlap,
            overlap_param_gather=overlap,
            bucket_size=bucket_size,
        )
        halves = self.bare if dtype == torch.float32 else [Float16Module(config, chunk) for chunk in self.bare]
        self.model = [DistributedDataParallel(config, wrapping, chunk) for chunk in halves]
        settings = OptimizerConfig(
            optimizer=algorithm,
            lr=1e-2,
            min_lr=1e-4,
            use_distributed_optimizer=distributed,
            overlap_param_gather=overlap,
            initial_loss_scale=64,
            loss_scale_window=2,
            **(_OFFLOADING if offload else {}),
            **precision,
        )
        self.optimizer = get_megatron_optimizer(settings, self.model)
        self.scheduler = OptimizerParamScheduler(
            self.optimizer,
            init_lr=1e-3,
            max_lr=1e-2,
            min_lr=1e-4,
            lr_warmup_steps=2,
            lr_decay_steps=10,
            lr_decay_style="cosine",
            start_wd=0.01,
            end_wd=0.1,
            wd_incr_steps=10,
            wd_incr_style="linear",
        )
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss
        if overlap:
            pauses = [chunk.no_sync for chunk in self.model]
            config.no_sync_func = pauses if layout.vpp else pauses[0]

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    @cuda_stand_ins()
    def train(self, *steps):
        """Take these steps, each on data of its own. Returns their losses, which only the last stage has."""
        return [loss for step in steps for loss in self._step(step)]

    @cuda_stand_ins()
    def step_on_noise(self, count):
        """On made-up gradients, since a forward pass on a CPU takes other stand-ins in each release."""
        for step in range(count):
            for parameter in (p for chunk in self.bare for p in chunk.parameters() if p.requires_grad):
                parameter.main_grad.copy_(noise(*parameter.shape, seed=step))
            self.optimizer.step()
            self.scheduler.step(1)

    def _step(self, step):
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        data = torch.Generator().manual_seed(100 * step + parallel_state.get_data_parallel_rank())
        tokens = torch.randint(32, (MICROBATCHES, BATCH, SEQUENCE + 1), generator=data)
        losses = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(tokens) for _ in self.model],
            model=self.model,
            num_microbatches=MICROBATCHES,
            seq_length=SEQUENCE,
            micro_batch_size=BATCH,
        )
        stepped, _, _ = self.optimizer.step()
        assert stepped
        self.scheduler.step(1)
        return losses

    def pieces(self):
        """This rank's part of the weights and of all that the optimizer keeps for them: see `assemble`."""
        places = _places(self.bare)
        found = weight_pieces(self.bare)
        for optimizer in self._optimizers():
            for parameter, master, span in _masters(optimizer):
                name, shape, positions = places[parameter]
                state = {"master": master, **optimizer.optimizer.state.get(master, {})}
                state["master"] = state.pop("master_param", master)
                for field, values in state.items():
                    if field not in ("step", "padding"):
                        found.append((field, name, shape, positions[span], _numbers(values)))
        return found

    def steps_taken(self):
        """The counts that Adam corrects its bias by."""
        states = [state for part in self._optimizers() for state in part.optimizer.state.values()]
        return {int(state["step"]) for state in states}

    def _optimizers(self):
        return [part for part in self.optimizer.chained_optimizers if not part.is_stub_optimizer]


@cuda_stand_ins()
def build_chunks(layout, seed, *, vocabulary=64, tied=True, experts=None, dropout=0.0, **settings):
    """This rank's bare GPTModels, one for each virtual stage."""
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    # Sharded weights are cut from whole ones drawn on the CPU, so a stage's ranks have to draw alike.
    torch.manual_seed(seed + 100 * parallel_state.get_pipeline_model_parallel_rank())
    defaults = {"num_layers": 4, "hidden_size": 16, "ffn_hidden_size": 24, "params_dtype": torch.float32}
    settings = defaults | settings
    config = TransformerConfig(
        num_attention_heads=8,
        num_query_groups=4,
        kv_channels=4,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=True,
        hidden_dropout=dropout,
        attention_dropout=dropout,
        num_moe_experts=experts,
        moe_token_dispatcher_type="alltoall",
        use_cpu_initialization=True,
        pipeline_dtype=settings["params_dtype"],
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp,
        expert_model_parallel_size=layout.ep,
        **settings,
    )
    chunks = []
    for stage in range(layout.vpp) if layout.vpp else [None]:
        chunk = GPTModel(
            config,
            get_gpt_layer_local_spec(num_experts=experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"),
            vocab_size=vocabulary,
            max_sequence_length=SEQUENCE,
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=tied,
            position_embedding_type="rope",
            vp_stage=stage,
        )
        for parameter in chunk.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunks.append(chunk)
    return chunks


@cuda_stand_ins()
def save_with_megatron(state, path, **options):
    """In Megatron's own format. It would spawn a process for its queue, which imports torch anew on every rank."""
    path.mkdir(parents=True, exist_ok=True)
    writer = sys.modules.get("megatron.core.dist_checkpointing.strategies.filesystem_async")  # Until 0.19.
    with mock.patch.object(writer, "_results_queue", _queue(), create=True) if writer else contextlib.nullcontext():
        dist_checkpointing.save(state, str(path), **options)


@functools.cache
def _queue():
    return multiprocessing.get_context("fork").Manager().Queue()


def weight_pieces(chunks):
    """This rank's part of the weights of bare chunks: see `assemble`."""
    return [("weight", *place, _numbers(parameter)) for parameter, place in _places(chunks).items()]


def assemble(pieces_by_rank):
    """Whole tensors, as {field: {name: tensor}}. Fails if ranks disagree on an element or none holds it."""
    wholes = defaultdict(dict)
    for rank, pieces in enumerate(pieces_by_rank):
        for field, name, shape, positions, values in pieces:
            flat = wholes[field].setdefault(name, np.full(shape, np.nan, np.float32)).reshape(-1)
            agreed = np.isnan(flat[positions]) | (flat[positions] == values)
            assert agreed.all(), f"rank {rank} disagrees with an earlier one on the {field} of {name}"
            flat[positions] = values
    holes = [(field, name) for field in wholes for name, whole in wholes[field].items() if np.isnan(whole).any()]
    assert not holes
    return {field: {name: torch.from_numpy(whole) for name, whole in wholes[field].items()} for field in wholes}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _forward(batches, chunk):
    tokens = next(batches)
    output = chunk(tokens[:, :-1], None, None, labels=tokens[:, 1:].contiguous())
    return output, lambda losses: (losses.float().mean(), losses.float().mean().item())


def _numbers(tensor):
    return tensor.detach().float().flatten().numpy().copy()


def _places(chunks):
    """Each parameter's name in the unsplit model, its whole shape, and where its elements lie in that, flattened.

    This goes by how the layers compute, and never by `sharded_state_dict`, which is what ckpt goes by.
    """
    size, rank = parallel_state.get_tensor_model_parallel_world_size(), parallel_state.get_tensor_model_parallel_rank()
    places = {}
    for chunk in chunks:
        for local_name, parameter in chunk.named_parameters():
            name = _unsplit_name(chunk, local_name)
            shape = list(parameter.shape)
            axis = 1 if re.search("linear_proj|linear_fc2", name) else 0
            split = re.search("linear_|word_embeddings|output_layer", name)
            shape[axis] *= size if split else 1
            positions = np.arange(np.prod(shape)).reshape(shape)
            if split:
                # A rank holds its rows of the gate and then its rows of the up projection.
                fused = np.split(positions, 2) if "linear_fc1" in name else [positions]
                positions = np.concatenate([np.split(part, size, axis)[rank] for part in fused])
            places[parameter] = (name, tuple(shape), positions.reshape(-1))
    return places


def _unsplit_name(chunk, name):
    if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
        return "embedding.word_embeddings.weight"
    if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", name)):
        return name
    layer = chunk.decoder.layers[int(match[1])]
    rest = re.sub(r"local_experts\.(\d+)", lambda expert: str(layer.mlp.local_expert_indices[int(expert[1])]), match[2])
    return f"decoder.layers.{layer.layer_number - 1}.{rest}"


def _masters(optimizer):
    """Each parameter, the tensor that is stepped for it, and the span of the flat parameter that this covers."""
    if isinstance(optimizer, DistributedOptimizer):
        parameters = optimizer.model_float16_groups + optimizer.model_fp32_groups
        is_own = optimizer.config.use_precision_aware_optimizer
        halves = optimizer.shard_float16_groups if is_own else optimizer.shard_fp32_from_float16_groups
        masters = halves + optimizer.shard_fp32_groups
    elif hasattr(optimizer, "float16_groups"):
        parameters = optimizer.float16_groups + optimizer.fp32_from_fp32_groups
        masters = optimizer.fp32_from_float16_groups + optimizer.fp32_from_fp32_groups
    else:
        parameters = masters = [group["params"] for group in optimizer.param_groups]
    for group, master_group in zip(parameters, masters, strict=True):
        for parameter, master in zip(group, master_group, strict=True):
            if isinstance(optimizer, DistributedOptimizer):
                span = optimizer._get_model_param_range_map(parameter)["param"]
                yield parameter, master, slice(span.start, span.end)
            else:
                yield parameter, master, slice(None)
