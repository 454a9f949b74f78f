"""A MkDocs hook that adds the README, the changelog, linked files and the commands' help to the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

from rollscope.cli import _COMMANDS, _app

ROOT = Path(__file__).parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files, config):
    # With these links, the two pages read as if they lay in docs/.
    texts = {page: (ROOT / name).read_text("utf-8") for name, page in PAGES.items()}
    for page, text in texts.items():
        text = re.sub(r"\]\((?!https?:|#)", "](../", text).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=text))
    pages = "".join(page.content_string for page in files.documentation_pages())
    for name in set(re.findall(r"\]\(\.\./([^)#]+)", pages)) - PAGES.keys():
        if (ROOT / name).is_file():
            files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "commands.md":
        commands = _app(list(_COMMANDS)).generate_docs()
        markdown += commands[commands.index("\n## rollscope ") :]
    return re.sub(r"\]\(\.\./([^)#]+)", lambda link: f"]({PAGES.get(link[1], link[1])}", markdown)
