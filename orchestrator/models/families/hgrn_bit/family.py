"""The record of HGRN-Bit: how transformers comes to know it, in this process and in a saved model's folder."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.models.families.base import Family
from orchestrator.spec.extensions import register_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from orchestrator.models.kernel_api.kernel import Kernel
    from orchestrator.models.packed import Packed

_SHIPPED_FILES = ("../recurrence.py", "bit_layers.py", "configuration_hgrn_bit.py", "modeling_hgrn_bit.py")
_OWN_IMPORT = re.compile(r"^from orchestrator\.models\.families(\.hgrn_bit)?\.", re.MULTILINE)


def register() -> None:
    from orchestrator.models.families.hgrn_bit.modeling_hgrn_bit import HGRNBitForCausalLM

    register_model(HGRNBitForCausalLM)


def _save_code(config: "PreTrainedConfig", folder: str) -> None:
    for name in _SHIPPED_FILES:
        source = Path(__file__).parent / name
        code = _OWN_IMPORT.sub("from .", source.read_text("utf-8"))
        Path(folder, source.name).write_text(code, "utf-8")
    config.auto_map = {
        "AutoConfig": "configuration_hgrn_bit.HGRNBitConfig",
        "AutoModelForCausalLM": "modeling_hgrn_bit.HGRNBitForCausalLM",
    }


def _packed_inputs(packed: "Packed") -> dict[str, Any]:
    return {"continues": packed.continues}


def _kernels() -> Sequence["Kernel"]:
    from orchestrator.models.families.hgrn_bit.kernels import KERNELS

    return KERNELS


HGRN_BIT = Family(
    "HGRN-Bit",
    ("hgrn_bit",),
    register=register,
    has_positions=False,
    save_code=_save_code,
    no_weight_decay=("lower_bounds",),
    packed_inputs=_packed_inputs,
    packing_tolerance=5e-2,  # the noise of fp32 can tip the rounding of an activation to 8 bits
    kernels=_kernels,
)
