"""Plain torch in place of the compiled kernels of vLLM's CPU runner. They know no speculation, and no penalties."""

import itertools

import torch


def _nothing(*args, **kwargs):
    pass


def _requests(slots, starts):
    """Each request's place in the batch, its place in the runner's tables, and its rows among the tokens."""
    rows = itertools.starmap(slice, itertools.pairwise(starts.tolist()))
    return zip(itertools.count(), slots.tolist(), rows)


def _gather_blocks(table, output, slots, counts, rows):
    for place, slot in enumerate(slots.tolist()):
        output[place, : counts[slot]] = table[slot, : counts[slot]]


def _assign_slots(table, output, slots, starts, positions, block_size, is_enabled, padding):
    output.fill_(padding)
    for _, slot, rows in _requests(slots, starts) if is_enabled else ():
        output[rows] = table[slot, positions[rows] // block_size].long() * block_size + positions[rows] % block_size


def _take_prompts(inputs, following, slots, starts, tokens, prompt_lengths, computed):
    for _, slot, rows in _requests(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            inputs[rows] = tokens[slot, computed[slot] :][: rows.stop - rows.start]


def _number_tokens(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for place, slot, rows in _requests(slots, starts):
        lengths[place] = computed[slot] + rows.stop - rows.start
        positions[rows] = torch.arange(computed[slot], lengths[place])


def _take_sampled(inputs, slots, last_sampled, starts, lengths, prompt_lengths, *_):
    for place, slot, rows in _requests(slots, starts):
        if lengths[place] > prompt_lengths[slot]:
            inputs[rows.stop - 1] = last_sampled[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


def _note_sampled(slots, computed, last_sampled, counts, sampled, has_sampled, rejected, starts, tokens, totals):
    for place, slot, rows in _requests(slots, starts):
        if slot >= 0:
            computed[slot] += rows.stop - rows.start
        if slot >= 0 and has_sampled[place]:
            last_sampled[slot] = tokens[slot, totals[slot]] = sampled[place, 0].item()
            totals[slot] += 1


def _draw(scores, slots, temperatures, seeds, positions, is_unscaled, *_):
    def draw(row, slot, position):
        if not temperatures[slot]:
            return row.argmax().item()
        generator = torch.Generator().manual_seed((seeds[slot].item() + position) % 2**63)
        return (row / (temperatures[slot] if is_unscaled else 1)).softmax(-1).multinomial(1, generator=generator).item()

    return torch.tensor(list(map(draw, scores, slots.tolist(), positions.tolist())))


def _mix_experts(output, hidden, gate_and_up, down, first_bias, second_bias, shares, chosen, activation, *_):
    assert (first_bias, second_bias, activation) == (None, None, "silu")
    gate, up = torch.einsum("tkih,th->tki", gate_and_up[chosen], hidden).chunk(2, -1)
    output.copy_(torch.einsum("tkhi,tki,tk->th", down[chosen], torch.nn.functional.silu(gate) * up, shares))


def _gated_silu(result, gate_and_up):
    width = result.shape[-1]
    torch.mul(torch.nn.functional.silu(gate_and_up[..., :width]), gate_and_up[..., width:], out=result)


def _remember(keys, values, key_cache, value_cache, slots, *args, **kwargs):
    """A cache is [block, head, token of the block, channel]."""
    for new, cache in ((keys, key_cache), (values, value_cache)):
        by_token = cache.transpose(1, 2)
        by_token[slots // by_token.shape[1], slots % by_token.shape[1]] = new[: len(slots)]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    extras = (options["alibi_slopes"], options["s_aux"], options["softcap"] or None)
    if not options["causal"] or options["sliding_window"] != -1 or any(extra is not None for extra in extras):
        raise NotImplementedError("The stand-in has plain causal attention only.")
    block_size, heads_per_key = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        seen = torch.arange(length)
        blocks = block_table[request, seen // block_size]
        keys, values = (
            cache[blocks, :, seen % block_size].repeat_interleave(heads_per_key, dim=1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhc,khc->hqk", query[rows], keys) * scale
        is_later = seen > seen[length - scores.shape[1] :, None]
        output[rows] = torch.einsum("hqk,khc->qhc", scores.masked_fill(is_later, -torch.inf).softmax(-1), values)


FUNCTIONS = {
    "gather_block_table_cpu": _gather_blocks,
    "compute_slot_mapping_cpu": _assign_slots,
    "prepare_prefill_inputs_cpu": _take_prompts,
    "prepare_pos_seq_lens_cpu": _number_tokens,
    "combine_sampled_and_draft_tokens_cpu": _take_sampled,
    "post_update_cpu": _note_sampled,
    "gumbel_sample_cpu": _draw,
    "cpu_prepack_moe_weight": lambda weight, isa: weight.clone(),
    "cpu_fused_moe": _mix_experts,
    "cpu_attn_get_scheduler_metadata": _nothing,
    "cpu_attn_reshape_and_cache": _remember,
    "cpu_attention_with_kv_cache": _attend,
}
"""By their names in `vllm._cpu_ops`."""
OPERATORS = {
    "init_cpu_memory_env": ("(int[] numa_nodes) -> ()", _nothing),
    "cpu_attn_has_isa": ("(str isa) -> bool", lambda isa: False),
    "silu_and_mul": ("(Tensor(r!) result, Tensor gate_and_up) -> ()", _gated_silu),
}
"""By their names in `torch.ops._C`, with their signatures."""
