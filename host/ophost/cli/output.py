"""Print text that comes from plugins and users, without letting it steer the terminal."""

import sys
from typing import TextIO

from ophost.viz import printable


def say(text: object = "", file: TextIO | None = None) -> None:
    file = file or sys.stdout
    for line in str(text).split("\n"):
        print(printable(line, file.encoding or "utf-8"), file=file, flush=True)
