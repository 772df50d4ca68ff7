import math

import dspy
import numpy as np
import pytest
from scripted import Colour, Engine, in_format, make_rows

from shotsmith import compare
from shotsmith.oracles.metric import filled

NAN = math.nan


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([1, NAN, 0.5], [1, 0, 0.5]),
        ([-1, NAN, -10], [-1, -20, -10]),
        ([-1, 3, NAN], [-1, 3, -5]),
        ([NAN], [0]),
        ([], []),
    ],
)
def test_an_unanswerable_check_is_filled_in_below_the_answers(scores, expected):
    assert filled(np.array(scores)).tolist() == expected


def test_a_program_that_never_answers_loses_on_a_negative_scale(tmp_path):
    def program(reply):
        predictor = dspy.Predict(Colour)
        predictor.lm = dspy.LM(f"scripted/{reply(' ')[:3]}", engine=Engine(reply))
        return predictor

    programs = {"answers": program(lambda prompt: in_format(prompt, "red")), "mute": program(lambda prompt: "?")}
    result = compare(programs, make_rows(5), lambda row, prediction: -3.0, cache_dir=tmp_path, progress=False)
    assert (result["answers"].score, result["mute"].score) == (-3.0, -6.0)
