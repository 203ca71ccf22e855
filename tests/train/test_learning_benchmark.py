"""The benchmark that trains with and without the approximation."""

import pytest

from benchmarks import learning


def test_each_run_gets_a_row_with_both_divergences(recipe, capsys):
    recipe.write_text(recipe.read_text() + "eval.prompts: 8\n")
    learning.main(["--recipe", str(recipe), "--seeds", "3"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[:2] for row in rows] == [["exact", "3"], ["approximate", "3"]]
    exact, approximate = ([float(cell) for cell in row[2:]] for row in rows)
    assert exact[0] != exact[1]
    assert approximate == pytest.approx(exact, rel=0.2)
