"""What came back for a request, and whether the cache may hold it."""

from typing import Any, NamedTuple

from dspy.lm15 import Request, Response

from shotsmith._dspy import response_from_dict, response_to_dict
from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.provider_errors import REFUSED
from shotsmith.oracles.requests.truncation import had_no_room_to_think, overflowed_context


class Reply(NamedTuple):
    """The response if there was one, the reason if it is no answer, and what it cost."""

    response: Response | None
    unanswerable: str | None
    cost: Cost

    @property
    def storable(self) -> bool:
        """Only what the model said is stored. A context limit or a filter may be gone by the next run."""
        if self.response is None:
            return False
        return not self.unanswerable or any(part.type == "refusal" for part in self.response.message.parts)

    def dump(self) -> dict[str, Any]:
        # The provider's raw payload stays out: it can hold headers.
        response = self.response and response_to_dict(self.response)
        return {"response": response, "verdict": self.unanswerable, "tokens": self.cost.tokens, "usd": self.cost.usd}

    @classmethod
    def load(cls, record: Any, request: Request | None = None) -> "Reply | None":
        """None for a record that is missing, damaged or not the model's own, whose request is then sent again.

        Without its request, a record that may have been cut by a limit is None too.
        """
        try:
            cost = Cost(1, int(record["tokens"]), float(record["usd"]))
            response, reason = response_from_dict(record["response"]), record["verdict"] and REFUSED
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
        if overflowed_context(response, request) or had_no_room_to_think(response, request):
            return None
        return cls(response, reason, cost)
