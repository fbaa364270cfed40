import re

from jbn import demo


def test_demo_learns_the_digits_and_names_its_path(capsys):
    assert demo.main([]) == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"360 held-out digits: ([\d.]+)%", printed)[1]) >= 98
    assert re.search(r"batch_norm_train: \d+ steps on the (xla|mosaic) path", printed)
    assert re.search(r"conv: \d+ steps on the (xla|mosaic) path", printed)


def test_demo_fails_when_nothing_is_learned(monkeypatch, capsys):
    monkeypatch.setattr(demo, "STEPS", 0)
    assert demo.main([]) == 1
    assert "below the expected 98%" in capsys.readouterr().err
