"""Remove what identifies a machine from the recordings in a folder, in place.

Works on the text, so numbers and layout stay exactly as each tool wrote them.
"""

import argparse
import re
from pathlib import Path

REPLACEMENTS = (
    (r'("host_name": *")[^"]*', r"\1host"),
    (r"(?i)\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "00000000-0000-0000-0000-000000000000"),
    # An absolute path keeps its last part.
    (r'(?<=["( ])/(?:[\w.+-]+/)+', ""),
)


def scrub(text: str) -> str:
    for pattern, replacement in REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for path in parser.parse_args().out.iterdir():
        if path.suffix in {".csv", ".json", ".jsonl"}:
            path.write_text(scrub(path.read_text()))
