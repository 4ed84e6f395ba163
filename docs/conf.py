"""Sphinx's settings for `make docs`. The pages are plain Markdown, and index.md's links give the site its menu."""

import re

project = "Onward"
extensions = ["myst_parser"]
myst_heading_anchors = 3
html_theme = "furo"
html_title = "Onward"
html_show_copyright = False
smartquotes = False


def _add_menu(app, name, source):
    if name != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        pages = dict.fromkeys(re.findall(r"\]\(([\w-]+)\.md\)", section))
        source[0] += "\n".join(["\n```{toctree}", f":caption: {caption}", ":hidden:", *pages, "```\n"])


def _unlink_sources(app, name, source):
    """The site has only the pages, so a link to a file of the repository becomes its path."""
    source[0] = re.sub(r"\[[^]]*\]\(\.\./([^)]*)\)", r"`\1`", source[0])


def setup(app):
    app.connect("source-read", _unlink_sources)
    app.connect("source-read", _add_menu)
