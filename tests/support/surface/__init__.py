"""Lists what programs can depend on, by running Scorewright: commands, flags, recipe keys, JSON keys, files and routes.

A surface is a set of lines in sections. Each section is a function that takes the study's folder, runs commands in a
scratch folder, and yields lines. The same functions record a release and check the present source, so they know no
module of the product but `harness.cli.main`.

To record a release: python -m tests.support.surface CHECKOUT tests/stored/surface-COMMIT.json
"""

from contextlib import chdir

from tests.support.surface import inputs, launches, outputs
from tests.support.surface.samples import write_data

QUICK = {section.__name__: section for section in (*inputs.SECTIONS, *outputs.SECTIONS)}
SLOW = {section.__name__: section for section in launches.SECTIONS}


def collect(name, study, scratch, sought=None):
    """Returns a section's lines. `study` is only read, and holds `base`, `key.pub` and `run`: a signed vision CM.

    With `sought`, the recipes section tries only the values that those lines name, as each takes a tenth of a second.
    """
    with chdir(scratch):
        write_data()
        return set(inputs.recipes(study, sought) if name == "recipes" else (QUICK | SLOW)[name](study))
