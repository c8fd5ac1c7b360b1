"""Low-rank factor pairs: a layer's weight as the sum of `<layer>.nodes.<n>.0 @ ….1`."""

from tensorgraft.models.factors.decomposing import decompose_factors, merge_factors
from tensorgraft.models.factors.equalizing import check_factors, equalize_factors
from tensorgraft.models.factors.listing import count_factors, list_factors

__all__ = [
    "check_factors",
    "count_factors",
    "decompose_factors",
    "equalize_factors",
    "list_factors",
    "merge_factors",
]
