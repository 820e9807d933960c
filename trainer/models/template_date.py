"""Fixes the date that a chat template writes as today's, which would otherwise change every run's tokens."""

import re
from datetime import date

DEFAULT = "26 Jul 2024"
"""Llama 3's own fallback. It is written as it stands, whatever format the template asks for."""
MACRO = re.compile(r"\{%- macro strftime_now\(format\) -%\}(?:\{# (.*?) #\})?(.*?)\{%- endmacro -%\}")


def with_fixed_date(template: str, day: date | None) -> str:
    """Defines `strftime_now` in the template itself, so that an export writes the same date in plain transformers."""
    if "strftime_now" not in template or (day is None and MACRO.search(template)):
        return template
    body, template = DEFAULT, MACRO.sub("", template)
    if day:
        codes = sorted(set(re.findall(r"%-?[aAbBcCdDeFgGhHIjklmMpRSTuUVwWxXyY]", template)))
        body = f"{{# {day} #}}{{{{ format" + "".join(f" | replace('{c}', '{day:{c}}')" for c in codes) + " }}"
    return "{%- macro strftime_now(format) -%}" + body + "{%- endmacro -%}" + template


def date_of(template: str) -> str | None:
    """Returns the date that `with_fixed_date` put in a template."""
    found = MACRO.search(template)
    return (found[1] or found[2]) if found else None
