"""Records: the state of a model's expert adapters, with the contract that they were made under."""

from tensorgraft.models.lora.records.capturing import capture_lora
from tensorgraft.models.lora.records.checking import check_lora
from tensorgraft.models.lora.records.describing import lora_info
from tensorgraft.models.lora.records.restoring import restore_lora

__all__ = ["capture_lora", "check_lora", "lora_info", "restore_lora"]
