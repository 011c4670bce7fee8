"""Loads a checkpoint as transformers' own text model. Weights that would load wrongly are refused."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.quantizers.auto import AutoHfQuantizer

from engine_adapter.local.loading.device import choose_device
from engine_adapter.local.options import EngineOptions

log = logging.getLogger(__name__)

SCALE_NAMES = re.compile(r"weight_scale|_scale_inv$|[._]scales$")
"""Matches the names of the scales that a quantised weight must be multiplied by."""
TOWER_NAMES = re.compile(r"vision|visual|audio")
"""Matches the weights of a multimodal model's encoders for images and sound."""


def load_model(folder: Path, options: EngineOptions) -> Any:
    device = choose_device(options.device)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    text = config.get_text_config(decoder=True)
    quantisation = _quantisation_config(config)
    if quantisation and not AutoHfQuantizer.supports_quant_method(quantisation):
        raise ValueError(f"it is quantised with {quantisation['quant_method']}, which transformers cannot read")
    dtype: str = options.dtype
    if dtype == "auto" and device.type == "cuda" and config.dtype != torch.float16:
        dtype = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    # Some multimodal checkpoints load only as a whole, with the text model inside.
    wrapped = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loaded: Any = (AutoModelForImageTextToText if wrapped else AutoModelForCausalLM).from_pretrained(
        folder,
        dtype=dtype,
        device_map=device,
        # transformers' default attention leaves a soft cap out.
        attn_implementation="eager" if getattr(text, "attn_logit_softcapping", None) else None,
        trust_remote_code=options.trust_remote_code,
        output_loading_info=True,
    )
    model, report = loaded
    head = mtp_head_pattern(text)
    unused = [name for name in report["unexpected_keys"] if not (head.search(name) or TOWER_NAMES.search(name))]
    check_weights(report["missing_keys"], unused)
    if quantisation and not getattr(model, "is_quantized", False):
        log.warning(
            "transformers cannot run %s weights here, so it expanded them to %s. They take %.1f GB.",
            quantisation["quant_method"],
            str(model.dtype).removeprefix("torch."),
            model.get_memory_footprint() / 1e9,
        )
    _drop_towers(model)
    return model.requires_grad_(False)


def _quantisation_config(config: Any) -> dict[str, Any]:
    stated = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config(decoder=True)))
    return dict(next(filter(None, stated), {}))


def mtp_head_pattern(text_config: Any) -> re.Pattern[str]:
    """Matches the weights of an MTP head, which are stored under `mtp` or as one more layer."""
    depth = getattr(text_config, "num_hidden_layers", None)
    return re.compile(rf"^(model\.)?(mtp[._]|(language_model\.)?layers\.{depth}\.)")


def check_weights(missing: Iterable[str], unused: Iterable[str]) -> None:
    """Refuse a checkpoint that lacks weights, or whose quantisation scales were not applied."""
    if lacking := sorted(missing):
        raise ValueError(f"the checkpoint lacks {len(lacking)} of the model's weights, such as {lacking[0]}")
    if scales := sorted(filter(SCALE_NAMES.search, unused)):
        raise ValueError(f"it is quantised in a way that transformers does not apply: {scales[0]} went unused")


def _drop_towers(model: Any) -> None:
    """The engine reads only text, so the encoders for images and sound give their memory to the cache."""
    wrapper, decoder = model.base_model, model.get_decoder()
    parts = dict(wrapper.named_children())
    if decoder in parts.values():
        for name, part in parts.items():
            if isinstance(part, PreTrainedModel) and part is not decoder:
                setattr(wrapper, name, None)
