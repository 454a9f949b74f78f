"""A Griffe extension that shows the doctests in docstrings as code, where Markdown would see a quotation."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", obj.docstring.value)
