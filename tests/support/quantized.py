"""Writes a saved model in the layouts that quantized models are published in.

Beside each goes a twin with plain weights, which the format's own library has dequantized.
"""

import json
import math
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

from orchestrator.models.bitsandbytes_import import import_bitsandbytes

_IN_A_LAYER = r"(?!.*(vision|visual|audio|mtp)).*\.(layers|h)\.\d+\."
_LINEAR_LAYERS = re.compile(_IN_A_LAYER + r".*(proj\w*|\.w[123]|c_attn|c_fc)\.weight")
_ALSO_IN_TOWERS = re.compile(r".*\.(layers|h)\.\d+\..*(proj\w*|\.w[123]|c_attn|c_fc|fc[12])\.weight")
_FUSED_EXPERTS = re.compile(_IN_A_LAYER + r"mlp\.experts\.(gate_up|down)_proj")
_SKIPPED = "model.layers.1.mlp"
"""Unsloth's dynamic uploads leave such modules unquantized."""


class Form(NamedTuple):
    config: dict
    keys: re.Pattern
    """The stored tensors that are quantized."""
    write: Callable
    """Turns a key and its weight into the tensors to store, and the library's dequantized weight."""


def _bitsandbytes(key, weight, quant_type, nested, storage):
    library = import_bitsandbytes()
    is_conv1d = bool(re.search(r"\.h\.\d+\.", key))
    matrix = (weight.T if is_conv1d else weight).contiguous()
    codes, state = library.quantize_4bit(
        matrix, quant_type=quant_type, compress_statistics=nested, quant_storage=getattr(torch, storage)
    )
    stored = {key: codes} | {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
    state.shape = (matrix.numel() // 64, 64)  # with AVX-512, its kernel takes each row for whole blocks
    values = library.dequantize_4bit(codes, state).view(matrix.shape)
    return stored, values.T if is_conv1d else values


def _bitsandbytes_form(quant_type, nested=False, storage="uint8", skipped=None):
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": quant_type,
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_quant_storage": storage,
        "bnb_4bit_compute_dtype": "float32",
        "llm_int8_skip_modules": skipped,
    }
    return Form(config, _ALSO_IN_TOWERS, partial(_bitsandbytes, quant_type=quant_type, nested=nested, storage=storage))


def _mxfp4(key, weight):
    blocks = weight.mT.unflatten(-1, (-1, 32))  # [experts, outputs, blocks, 32]
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    scaled = blocks / exponents.exp2()[..., None]
    codes = (scaled[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1).to(torch.uint8)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    scales = (exponents + 127).to(torch.uint8)
    values = convert_moe_packed_tensors(packed, scales, dtype=torch.float32)
    return {f"{key}_blocks": packed, f"{key}_scales": scales}, values


def _fp8_blocks(key, weight, size):
    if weight.dim() == 3:
        stored, values = zip(*(_fp8_blocks(key, matrix, size) for matrix in weight), strict=True)
        return {name: torch.stack([parts[name] for parts in stored]) for name in stored[0]}, torch.stack(values)
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % size, 0, -rows % size))
    blocks = padded.view(-1, size, math.ceil(columns / size), size)
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).view_as(padded).to(torch.float8_e4m3fn)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)  # it takes only whole blocks
    return {key: codes[:rows, :columns], f"{key}_scale_inv": scales}, values[:rows, :columns]


def _fp8_blocks_form(size):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [size, size]}
    narrower_than_a_block = ["shared_expert_gate", "in_proj_a", "in_proj_b"]
    config["modules_to_not_convert"] = ["lm_head", *narrower_than_a_block]
    keys = re.compile(rf"(?!.*in_proj_[ab]\.)({_LINEAR_LAYERS.pattern}|{_FUSED_EXPERTS.pattern})")
    return Form(config, keys, partial(_fp8_blocks, size=size))


def _fp8_tensor(key, weight):
    scale = (weight.abs().max() / 440).bfloat16()
    codes = (weight / scale).to(torch.float8_e4m3fn)
    activation_scale = key.removesuffix("weight") + "activation_scale"
    stored = {key: codes, f"{key}_scale_inv": scale, activation_scale: torch.tensor(0.5).bfloat16()}
    return stored, Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)


def _int4(key, weight, settings):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=settings)
    groups = weight.unflatten(-1, (-1, settings["group_size"] or weight.shape[-1]))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    compressed = PackedQuantizationCompressor.compress(state, scheme)
    values = PackedQuantizationCompressor.decompress(compressed, scheme)["weight"]
    return {key.removesuffix("weight") + name: part for name, part in compressed.items()}, values


def _int4_form(group_size, symmetric):
    strategy = "group" if group_size else "channel"
    settings = {"type": "int", "num_bits": 4, "strategy": strategy, "group_size": group_size, "symmetric": symmetric}
    config = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": settings, "input_activations": None}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    return Form(config, _LINEAR_LAYERS, partial(_int4, settings=settings))


FORMS = {
    "nf4": _bitsandbytes_form("nf4"),
    "nf4-unsloth": _bitsandbytes_form("nf4", nested=True, skipped=["lm_head", _SKIPPED]),
    "fp4": _bitsandbytes_form("fp4", nested=True, storage="bfloat16"),
    "mxfp4": Form(
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
        _FUSED_EXPERTS,
        _mxfp4,
    ),
    "fp8-block": _fp8_blocks_form(8),
    # Its blocks divide no tiny model's widths, as 128 does not divide the 576 of DeepSeek-V3's `kv_a_proj_with_mqa`.
    "fp8-ragged": _fp8_blocks_form(28),
    "fp8-128": _fp8_blocks_form(128),
    "fp8-tensor": Form(
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        },
        _LINEAR_LAYERS,
        _fp8_tensor,
    ),
    "int4": _int4_form(16, symmetric=True),
    "int4-asymmetric": _int4_form(16, symmetric=False),
    "int4-channel": _int4_form(None, symmetric=True),
}


class Quantized(NamedTuple):
    folder: Path
    twin: Path
    """The same model with the dequantized values as plain weights."""


def save_quantized(parent, plain_folder, form_name):
    """Writes the model of `plain_folder`, with all its other files, into two new folders in `parent`."""
    form = FORMS[form_name]
    skipped = tuple(f"{module}." for module in form.config.get("llm_int8_skip_modules") or ())
    stored = {}
    twin = {}
    for key, weight in load_file(Path(plain_folder, "model.safetensors")).items():
        if form.keys.fullmatch(key) and not key.startswith(skipped):
            parts, twin[key] = form.write(key, weight)
            stored |= parts
        else:
            stored[key] = twin[key] = weight
    saved = Quantized(Path(parent, form_name), Path(parent, f"{form_name}-dequantized"))
    for folder, tensors in zip(saved, (stored, twin), strict=True):
        shutil.copytree(plain_folder, folder)
        contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    changes = {"quantization_config": form.config}
    if form.config["quant_method"] == "bitsandbytes":
        changes["transformers_version"] = "4.57.1"  # whose experts were linear layers, and so were quantized
    change_config(saved.folder, **changes)
    return saved


def change_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes, indent=2))
