"""Generates docs/reference/ from the code. `make docs` runs it, and a test fails when the pages are stale.

The lists come from the code, and each sentence from beside the thing that it describes:

- A recipe key, a stored field, a path of a run folder and an error class have their docstrings.
- A command has its help, its flags' help, and the part of its docstring after a form feed, which `--help` leaves out.
- A built-in layout or recipe has the comment at the top of its file.
- Anything else is a block in some docstring, from a line `Reference: PAGE > SECTION > SUBSECTION` on. It is Markdown,
  where `{NAME}` is a constant of its module. pages.py names the sections, and a subsection needs only its block.

A block on a class is followed by the class's fields, and one on a dict by its items. One on a set or a `Literal` must
name every member.
"""
