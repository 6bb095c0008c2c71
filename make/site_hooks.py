"""Puts the examples into the site, so that the manual's links to them work there as on disk."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for path in [*ROOT.glob("examples/*.py"), *ROOT.glob("examples/*/README.md")]:
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/").replace("](../../docs/", "](../../")
