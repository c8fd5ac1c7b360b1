"""The domain bricks of LayerCake models: modules of one width that fit a core of any size."""

from tensorgraft.models.domains.listing import describe_domains, list_domains
from tensorgraft.models.domains.moving import extract_domain, paste_domains, verify_domains
from tensorgraft.models.domains.order import keep_domain_order

__all__ = [
    "describe_domains",
    "extract_domain",
    "keep_domain_order",
    "list_domains",
    "paste_domains",
    "verify_domains",
]
