"""The README, CONTRIBUTING and the manual, and the code in them."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "benchmarks/README.md")]
PAGES += sorted(DOCS.glob("*.md"))
FENCE = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.M | re.S)


def blocks(page, *languages):
    found = FENCE.findall(page.read_text("utf-8"))
    return [textwrap.dedent(code) for language, code in found if language in languages]


def code_in_sentences(page):
    spans = re.findall(r"`([^`]+)`", FENCE.sub("", page.read_text("utf-8")))
    return [" ".join(span.split()) for span in spans]
