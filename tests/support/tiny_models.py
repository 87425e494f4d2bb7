"""Tiny random models of every architecture in transformers' weight-conversion table."""

import copy
import functools
import importlib
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

EXTRAS = (
    "gpt_oss llama4 gemma3 glm4_moe deepseek_v3 mixtral qwen2_moe qwen3_moe "
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe llava vit"
)
LAYERS = 4
VOCABULARY = 128

# The auto mappings that give a model type its class, best first.
HEADS = (
    "IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM CAUSAL_LM MASKED_LM OBJECT_DETECTION "
    "IMAGE_CLASSIFICATION VIDEO_CLASSIFICATION INSTANCE_SEGMENTATION DEPTH_ESTIMATION TIME_SERIES_PREDICTION"
)

# The classes that neither their name nor the auto mappings lead to, as "class" or "model package.class".
CLASSES = {
    "MaskFormerDetrDecoder": "maskformer.MaskFormerDetrDecoder",
    "UnlimitedOcrSamVisionEncoder": "unlimited_ocr.UnlimitedOcrSamVisionEncoder",
    "UnlimitedOcrVisionEncoder": "unlimited_ocr.UnlimitedOcrVisionEncoder",
    "colqwen2": "ColQwen2ForRetrieval",
    "dots3_note_audio_encoder": "dots3_note.Dots3NoteAudioModel",
    "dots3_note_vision_encoder": "dots3_note.Dots3NoteVisionModel",
    "gradium_phonon_tts": "GradiumPhononTTSForConditionalGeneration",
    "jev": "JevForDecision",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "shieldgemma2": "ShieldGemma2ForImageClassification",
    "step3p5_vision": "step3p7.Step3p7VisionModel",
    "tipsv2_dpt": "Tipsv2DptForDensePrediction",
    "mlcd_vision": "MLCDVisionModel",
    # Every class of these two types has an entry of its own. The same conversions reach the model by other keys.
    "qwen2_5_omni_thinker": "Qwen2_5OmniThinkerForConditionalGeneration",
    "qwen3_omni_moe_thinker": "Qwen3OmniMoeThinkerForConditionalGeneration",
}

# The largest value of a config field. The first pattern that matches the whole name counts.
CAPS = {
    r"(num_hidden|num|n|encoder|decoder|decoder_num_hidden)_layers|depth|max_window_layers": LAYERS,
    r"depths|stage_numb_of_layers|stage_num_blocks|first_k_dense_replace|num_dense_layers|n_group|topk_group": 1,
    r"num_expert_group|word_(timestamp|boundary)_layer": 1,
    r".*vocab_size.*|codebook_size": VOCABULARY,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|.*key_value.*heads.*|o_groups|n_groups|group_detr": 2,
    r".*heads(_per_layer)?|(num|num_local|n_routed|moe_num)_experts|zero_expert_num|num_quantizers": 4,
    r"qk_head_dim": 16,
    r".*head_dim|.*dim_head|mamba_d_(state|head)|ssm_state_size|mamba_dt_rank|rotary_dim|num_filters": 8,
    r"(moe|.*shared?).*_intermediate_size|expert_ffn_hidden_size|share_expert_dim": 24,
    r".*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|mlp_dim|.*feed_forward_hidden_size": 48,
    r"kv_lora_rank": 16,
    r".*rank": 12,
    r".*hidden_(size|dim).*|d_model|.*embed(ding)?_(dim|size)|.*channels|.*feature_size|upsample_groups": 32,
    r"(project.*|adapter_.*|output|vision_output|codebook|decoder|condition|quantization)_(dim|size)": 32,
    r"max_position_embeddings|max_source_positions": 128,
    r"num_queries|num_denoising|two_stage_num_proposals": 10,
}

# What the caps get wrong or the defaults leave out, by a config's model type, or its class name if it has none.
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
_DETR = {"backbone_config": _RESNET | {"out_indices": [1, 2, 3, 4]}}
_DETR_WITH_MASKS = _DETR | {"d_model": 128, "encoder_attention_heads": 8, "encoder_layers": 2, "decoder_layers": 2}
_SLIDING = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 24, "qk_nope_head_dim": 16}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
OVERRIDES = {
    "beit": {"out_indices": [1, 2, 3, 4]},
    "conditional_detr": _DETR_WITH_MASKS,
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deformable_detr": _DETR,
    "detr": _DETR_WITH_MASKS,
    "dinov3_vit": {"num_register_tokens": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "dots3_note_text": {"per_layer_config": {2: _SLIDING, 3: _SLIDING}},
    "emu3_vqgan": {"channel_multiplier": [1, 2], "attn_resolutions": [1], "num_res_blocks": 1, "hidden_size": 64},
    "emu3": {"vocabulary_map": {"<image>": 126, "<|extra_200|>": 127}},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32, "position_embedding_type": "rotary"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_moe": {"head_dim": 8, "num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": {"head_dim": 8},
    "inkling_vision": {"patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "index_layers": None, "kv_source_layers": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "lw_detr": {"projector_scale_factors": [1.0], "num_feature_levels": 1},
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "Qwen3OmniMoeTalkerConfig": {"spatial_merge_size": 2},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "sapiens2_head": {"upsample_out_channels": [16, 8], "conv_out_channels": [8, 8]},
    "step3p5": {"sliding_window": 8},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
}

# The text configs whose multimodal rotary sections, which add up to half the rotary width, default in the model's code.
MROPE = dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), (2, 1, 1))
MROPE |= {"hunyuan_vl_text": (2, 1, 1), "ernie4_5_vl_moe_text": (1, 1, 2), "glm4v_moe_text": (1, 1, 0)}


class NotBuildable(Exception):
    """The architecture cannot be built on a CPU with the installed packages."""


@functools.cache
def _table_keys():
    if transformers.__version__.startswith("4."):
        return frozenset()
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    return frozenset(_build_checkpoint_conversion_mapping()) - {"legacy"}


def architectures():
    """The model types and class names that the other functions take, sorted."""
    return sorted(_table_keys() | set(EXTRAS.split()))


def _class_name(name):
    if name in CLASSES or name not in transformers.CONFIG_MAPPING:
        return CLASSES.get(name, name)
    mappings = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS.split()] + ["MODEL_MAPPING_NAMES"]
    for mapping in mappings:
        found = getattr(modeling_auto, mapping, {}).get(name)
        # An entry under a class's name hides the entry of its model type.
        if found and not (name in _table_keys() and found in _table_keys()):
            return found
    return name


def tiny_class(name):
    """The model class that the table's entry for `name` applies to, with a head if the model type has one."""
    if name == "MtpModel":
        raise NotBuildable("MtpModel: it is built and loaded from a main model, not from a config or a directory")
    package, _, class_name = _class_name(name).rpartition(".")
    module = importlib.import_module(f"transformers.models.{package}.modeling_{package}") if package else transformers
    if not hasattr(module, class_name):
        raise NotBuildable(f"{name}: transformers has no class for it")
    return getattr(module, class_name)


def _capped(field, value):
    if isinstance(value, list | tuple):
        return type(value)(_capped(field, item) for item in value)
    if type(value) is not int:
        return value
    if re.search(r"_id$|token_index$", field):
        return value if value < VOCABULARY else VOCABULARY // 2 + value % (VOCABULARY // 2)
    return min(value, next((cap for pattern, cap in CAPS.items() if re.fullmatch(pattern, field)), value))


def _cut_layers(fields, layers):
    """Cuts the lists with an item per layer down to `LAYERS` items, keeping a layer of each kind."""
    lists = {field: value for field, value in fields.items() if isinstance(value, list) and len(value) == layers}
    kinds = [[value[layer] for field, value in lists.items() if "type" in field] for layer in range(layers)]
    kept = sorted(sorted(range(layers), key=lambda layer: kinds[layer] in kinds[:layer])[:LAYERS])
    return {field: [value[layer] for layer in kept] for field, value in lists.items()}


def _shrunk(config):
    """A new config like `config`, with its sizes capped and its sub-configs shrunk."""
    fields = {field: value for field, value in vars(config).items() if not field.startswith("_")}
    fields.pop("ignore_keys_at_rope_validation", None)
    layers = getattr(config, "num_hidden_layers", None)
    if isinstance(layers, int) and layers > LAYERS:
        fields |= _cut_layers(fields, layers)
    for field, value in fields.items():
        fields[field] = _shrunk(value) if isinstance(value, transformers.PretrainedConfig) else _capped(field, value)
    # Latent attention, and a default without grouped queries, keep a key and a value for every head.
    if "num_key_value_heads" in fields and "num_attention_heads" in fields:
        ungrouped = vars(config)["num_key_value_heads"] == vars(config)["num_attention_heads"]
        if ungrouped or "kv_lora_rank" in fields:
            fields["num_key_value_heads"] = fields["num_attention_heads"]
    rope = fields.get("rope_parameters") or {}
    if "original_max_position_embeddings" in rope:  # The rotary scaling factor is checked against this length.
        fields["max_position_embeddings"] = config.max_position_embeddings
    if "mrope_section" in rope or config.model_type in MROPE:
        fields["rope_parameters"] = rope | {"mrope_section": list(MROPE.get(config.model_type, (2, 1, 1)))}
    if "stage_names" in fields:
        indices = config.out_indices
        fields["out_indices"] = indices if max(indices) <= LAYERS else list(range(LAYERS + 1))[-len(indices) :]
        del fields["stage_names"]
    return type(config)(**fields | copy.deepcopy(OVERRIDES.get(config.model_type or type(config).__name__, {})))


def tiny_config(name):
    """The default config of the architecture, shrunk."""
    model_class = tiny_class(name)
    # Some model types run on another architecture's class, and only their own config selects their entry.
    known = name in transformers.CONFIG_MAPPING
    config = _shrunk((transformers.CONFIG_MAPPING[name] if known else model_class.config_class)())
    if name in ("mlcd", "mlcd_vision"):  # Former names of the type, which only a published config.json carries.
        config.model_type = name
    return config


def tiny_model(name, seed=0):
    """A float32 model in eval mode whose parameters and saved floating-point buffers are all random."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            model = tiny_class(name)(tiny_config(name)).float().eval()
    except ImportError as error:
        raise NotBuildable(f"{name}: {' '.join(str(error).split())}") from error
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(-0.1, 0.1, generator=generator)
            if key.endswith("running_var"):  # A variance must be positive.
                tensor.add_(1)
    return model
