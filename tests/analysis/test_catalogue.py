from tzoo.analysis.reference import catalogue
from tzoo.core.shipped import ROOT


def test_the_pages_and_their_pictures_are_up_to_date():
    docs, made = ROOT / "docs", catalogue.files()
    for name, text in made.items():
        advice = "run: python -m tzoo.analysis.reference.catalogue docs"
        assert (docs / name).read_text(encoding="utf-8") == text, advice
    assert {f"patterns/{file.name}" for file in (docs / "patterns").iterdir()} <= made.keys()
