"""One module for each family, named for its `model_type`, with its class as FAMILY.

Listing them imports none, so the harness can refuse an architecture without torch.
"""

import pkgutil

from core.base.errors import BadInput


def module_of(model_type: object, place: str) -> str:
    supported = sorted(module.name for module in pkgutil.iter_modules(__path__))
    if model_type not in supported:
        raise BadInput(
            f"{place} has the architecture {model_type}, which Scorewright does not train.",
            f"It trains these values of model_type: {', '.join(supported)}.",
        )
    return f"{__name__}.{model_type}"
