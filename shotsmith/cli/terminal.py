"""Printing. Users' text stays text: there is no markup, and control characters are spelled out."""

import json
import re
import sys
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: object = "", *, aside: bool = False) -> None:
    """Print to standard output, or as an aside to standard error."""
    visible = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
    print(visible, file=sys.stderr if aside else sys.stdout, flush=True)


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
