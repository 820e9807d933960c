"""The stack that this process runs on."""

import transformers

from trainer.models.stacks.base import StackApi


def _installed() -> StackApi:
    # Each imports names that the other version of transformers lacks.
    if transformers.__version__.startswith("4."):
        from trainer.models.stacks.transformers_4 import Transformers4

        return Transformers4()
    from trainer.models.stacks.transformers_5 import Transformers5

    return Transformers5()


STACK = _installed()
