"""Why a server gives a request no scores. The names are public: replies and /health carry them."""

from typing import Literal

RefusalCause = Literal[
    "not_http",
    "not_json",
    "token",
    "no_route",
    "slow_body",
    "too_large",
    "bad_row",
    "too_long",
    "queue_full",
    "failed",
    "out_of_memory",
    "abandoned",
    "stalled",
]
