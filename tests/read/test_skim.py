import pytest

from rankfilter.read.parse import skim_text
from rankfilter.signs.sign import Meaning, Sign


@pytest.mark.parametrize(("pattern", "anchor"), [("quota gone", None), ("=> 1234", None), (r"^(?:quota|QUOTA)", "")])
def test_sign_that_is_added_later_is_found_with_or_without_plain_text(pattern, anchor, monkeypatch):
    def chosen():
        return skim_text.in_text(lines, frozenset())

    lines = [b"[rank0]: fine"] * 50 + [b"[rank0]: quota gone => 1234"] + [b"[rank0]: fine"] * 50
    assert 50 not in chosen()
    sign = Sign(Meaning.CAUSE, pattern, "")
    if anchor is not None:
        vars(sign)["anchor"] = anchor
    monkeypatch.setattr(skim_text, "SIGNS", [sign, *skim_text.SIGNS])
    assert 50 in chosen()
