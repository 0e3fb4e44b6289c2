from rankfilter.cli.table import aligned


def test_columns_line_up_by_their_width_on_a_terminal():
    rows = [("role", "", "state"), ("学习者", "", "ok"), ("a", "", "")]
    assert aligned(rows) == ["role      state", "学习者    ok", "a"]


def test_numbers_stand_at_the_right():
    rows = [("op", "count"), ("barrier", "7")]
    assert aligned(rows, has_numbers=True) == ["op       count", "barrier      7"]


def test_a_row_stays_one_whole_line_of_text_on_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    long = "word " * 100 + "end"
    rows = [("[bold]:smile:", long, "a\nb\x07\tc")]
    assert aligned(rows) == [f"[bold]:smile:  {long}  a    b\\x07      c"]
