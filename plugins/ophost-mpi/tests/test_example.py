from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "examples" / "train_digits_on_ranks.py"


@pytest.mark.parametrize("ranks", [None, 2])
def test_the_digits_example_reaches_its_goal(launch, ranks):
    assert f"ranks: {ranks or 1}" in launch(SCRIPT, ranks=ranks)
