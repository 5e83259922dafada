"""The table of model families. A model that is not in it is treated as a stock transformers model."""

from typing import TYPE_CHECKING

from orchestrator.models.families import stock
from orchestrator.models.families.base import Family
from orchestrator.models.families.hgrn_bit.family import HGRN_BIT
from orchestrator.models.families.hybrids import family as hybrids
from orchestrator.models.families.llama4 import LLAMA_4
from orchestrator.models.families.mamba.family import MAMBA, MAMBA_2

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

FAMILIES = (
    *stock.FAMILIES,
    *hybrids.FAMILIES,
    LLAMA_4,
    MAMBA,
    MAMBA_2,
    HGRN_BIT,
)

_BY_MODEL_TYPE = {model_type: family for family in FAMILIES for model_type in family.model_types}
_STOCK = Family()

# These go by a module's or a parameter's name alone, so they also hold for hybrids that borrow a family's layers.
NO_WEIGHT_DECAY = tuple({f".{name}" for family in FAMILIES for name in family.no_weight_decay})
UNQUANTIZED_LAYERS = {name for family in FAMILIES for name in family.unquantized_layers}
RMS_NORMS = {name for family in FAMILIES for name in family.rms_norms}
ZERO_CENTERED_NORMS = {name for family in FAMILIES for name in family.zero_centered_norms}
SWIGLU_MLPS = {name for family in FAMILIES for name in family.swiglu_mlps}
ROTARY_ATTENTIONS = {name for family in FAMILIES for name in family.rotary_attentions}


def family_of(config: "PreTrainedConfig") -> Family:
    """A model with towers belongs to the family of its language model."""
    text_config = getattr(config, "text_config", None) or config
    return family_of_type(text_config.model_type)


def family_of_type(model_type: object) -> Family:
    """Takes the `model_type` of a stored config, which may be missing or of any JSON type."""
    return _BY_MODEL_TYPE.get(str(model_type), _STOCK)
