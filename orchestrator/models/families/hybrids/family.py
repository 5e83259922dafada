"""The records of the hybrid families."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from orchestrator.models.families.base import Family

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from orchestrator.models.kernel_api.kernel import Kernel


def _replace_mixers(model: "PreTrainedModel") -> None:
    from orchestrator.models.families.hybrids.mixers import replace_mixers

    replace_mixers(model)


def _kernels() -> Sequence["Kernel"]:
    from orchestrator.models.families.hybrids.kernels import KERNELS

    return KERNELS


FAMILIES = (
    Family(
        "Qwen3.5",
        ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
        replace_modules=_replace_mixers,
        zero_centered_norms=("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm", "Qwen3NextRMSNorm"),
        swiglu_mlps=("Qwen3_5MLP", "Qwen3_5MoeMLP", "Qwen3NextMLP"),
        kernels=_kernels,
    ),
    Family(
        "Granite 4",
        ("granitemoehybrid", "bamba"),
        replace_modules=_replace_mixers,
        rms_norms=("GraniteMoeHybridRMSNorm", "BambaRMSNorm"),
    ),
    Family("Nemotron-H", ("nemotron_h",), replace_modules=_replace_mixers, bypassed_layers=("out_proj",)),
    Family(
        "Falcon-H1",
        ("falcon_h1",),
        replace_modules=_replace_mixers,
        bypassed_layers=("out_proj",),
        rms_norms=("FalconH1RMSNorm",),
    ),
    Family("LFM2", ("lfm2", "lfm2_moe"), replace_modules=_replace_mixers, rms_norms=("Lfm2RMSNorm", "Lfm2MoeRMSNorm")),
)
