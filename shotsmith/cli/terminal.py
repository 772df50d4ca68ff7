"""Printing. Users' text stays text: there is no markup, and control characters are spelled out."""

import json
import sys
from typing import Any

from shotsmith.text import visible


def say(text: object = "", *, aside: bool = False) -> None:
    """Print to standard output, or as an aside to standard error."""
    print(visible(str(text)), file=sys.stderr if aside else sys.stdout, flush=True)


class Output:
    """Under `--json`, standard output holds one JSON object and the words go to standard error."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json

    def say(self, text: object = "") -> None:
        say(text, aside=self.as_json)

    def result(self, content: dict[str, Any]) -> None:
        if self.as_json:
            print(json.dumps(content, indent=2))

    def estimate(self, estimate: Any) -> None:
        self.say(f"Dry run: nothing was sent.\n{estimate}")
        self.result({"estimate": estimate.to_dict()})
