"""What the cache holds for a request."""

from typing import Any, NamedTuple

from dspy._vendor.lm15.serde import response_from_dict, response_to_dict
from dspy.lm15 import Response

from shotsmith.oracles.requests.budget import Cost
from shotsmith.oracles.requests.provider_errors import REFUSED, TOO_LONG


class Reply(NamedTuple):
    """The response or the verdict on its prompt, and what it cost."""

    response: Response | None
    verdict: str | None
    cost: Cost

    def dump(self) -> dict[str, Any]:
        # The provider's raw payload stays out: it can hold headers.
        response = self.response and response_to_dict(self.response)
        return {"response": response, "verdict": self.verdict, "tokens": self.cost.tokens, "usd": self.cost.usd}

    @classmethod
    def load(cls, record: Any) -> "Reply | None":
        """None for a record that is missing or damaged, which is then bought again."""
        try:
            cost = Cost(1, int(record["tokens"]), float(record["usd"]))
            if record["verdict"] in (REFUSED, TOO_LONG):
                return cls(None, record["verdict"], cost)
            return cls(response_from_dict(record["response"]), None, cost)
        except (AttributeError, KeyError, TypeError, ValueError):
            return None
