import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from analysis.notebook import kinds
from analysis.notebook.parameters import spelt

COLUMNS = kinds.optional(kinds.many(kinds.Text, spaces=False))


@pytest.mark.parametrize(
    ("kind", "given", "meant"),
    [
        (kinds.Positive, "1e-3", 0.001),
        (kinds.Positive, 1, 1.0),
        (kinds.Whole, "1e3", 1000),
        (kinds.Whole, np.int64(3), 3),
        (kinds.Flag, "false", False),
        (kinds.ImageSize, "32", 32),
        (kinds.optional(kinds.Whole), "none", None),
        (kinds.several(kinds.Whole), "64 8", [8, 64]),
        (kinds.many(kinds.Whole), "(3, 4)", [3, 4]),
        (kinds.many(kinds.Text), "['a', \"b\"]", ["a", "b"]),
        (COLUMNS, "Grade (A-F)", ["Grade (A-F)"]),
        (COLUMNS, "Length [m]", ["Length [m]"]),
        (COLUMNS, "(a) first, Mass (kg, net)", ["(a) first", "Mass (kg, net)"]),
        (COLUMNS, "[m] above, depth [m]", ["[m] above", "depth [m]"]),
        (COLUMNS, '["Price, EUR", Owners\']', ["Price, EUR", "Owners'"]),
    ],
)
def test_text_means_what_it_says_and_a_control_spells_it_so(kind, given, meant):
    found = TypeAdapter(kind).validate_python(given)
    assert found == meant == TypeAdapter(kind).validate_python(spelt(found))
    assert type(found) is type(meant)


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        (kinds.Whole, True, "x must be a whole number of at least 1, not True."),
        (kinds.Positive, "nan", "x must be a number above 0, not 'nan'."),
        (kinds.Share, 1, "x must be a number above 0 and below 1, not 1."),
        (kinds.many(kinds.Whole), "1,0", "x must be a whole number of at least 1, not '0'."),
        (kinds.several(kinds.Whole), 8, "x must list two or more values to compare, not [8]."),
        (kinds.choice(["adam"]), "adma", "x must be one of these: adam, not 'adma'. Did you mean"),
    ],
)
def test_a_bad_value_says_what_would_do(kind, given, message):
    with pytest.raises(ValidationError) as caught:
        TypeAdapter(kind).validate_python(given)
    assert kinds.problems(caught.value, "x").startswith(message)
