import pytest

from tzoo.core.errors import TzooError
from tzoo.data.conll import Conll

SENTENCES = [
    (("# New York",), ("O", "B-LOC", "L-LOC")),
    (('Ada said "',), ("U-PER", "O", "O")),
]


def written(line, top="", end="\n"):
    blocks = [
        "".join(
            line.format(word=word, tag=tag, n=n) + "\n"
            for n, (word, tag) in enumerate(zip(texts[0].split(), tags, strict=True), 1)
        )
        for texts, tags in SENTENCES
    ]
    return (top + "\n".join(blocks)).replace("\n", end)


SAVED = {
    "plain.txt": (written("{word} {tag}"), {}),
    "header.tsv": (written("{word}\t{tag}", "Text\tLabel\n"), {}),
    "windows.conll": (written("{word}\t{tag}\t", "\ufeff", "\r\n"), {}),
    "2003.txt": (written("{word} NN  I-NP {tag}", "-DOCSTART- -X- -X- O\n\n"), {}),
    "counted.tsv": (written("{n}\t{word}\t{tag}", "#\tsource\t2009\tx\n# text = a\n"), {}),
    "named.txt": (written("{tag} NN {word}", "ner pos token\n"), {}),
    "own.txt": (written("{tag} {word}", "gold wort\n"), {"text": "wort", "label": "gold"}),
    "numbers.txt": (written("{word} {tag} x"), {"label": 1}),
    "tree.conllu": (
        written("{n}\t{word}\t_\t{tag}" + "\t_" * 6, "# sent_id = 1\n1-2\tboth" + "\t_" * 8 + "\n"),
        {},
    ),
    "quoted.tsv": (written('"{word}"\t"{tag}"').replace('"""', '""""'), {}),
    "sheet.csv": (
        written("{word};{tag}", "word;tag\n").replace('"', '""""').replace("\n\n", "\n;\n"),
        {},
    ),
}


@pytest.mark.parametrize("name", SAVED)
def test_sentences_are_read_however_they_were_saved(write, name):
    content, options = SAVED[name]
    rows = Conll(train=write(name, content), val=0, **options).examples("tags")["train"]
    assert [row[:2] for row in rows] == SENTENCES


def test_a_first_word_that_is_a_column_name_is_no_header(write):
    rows = Conll(train=write("a.txt", "text O\nme O\n"), val=0).examples("tags")["train"]
    assert rows[0].texts == ("text me",)


def test_it_gives_the_same_data_as_a_sentence_in_each_row(prepare, write):
    rows = "".join(f"{texts[0]}\t{' '.join(tags)}\n" for texts, tags in SENTENCES)
    table = {"type": "table", "train": write("rows.tsv", f"text\tlabel\n{rows}"), "val": 0}
    words = table | {"train": write("words.tsv", SAVED["header.tsv"][0])}
    conll = prepare(words | {"type": "conll"}, "tags")
    assert conll.fingerprint == prepare(table, "tags").fingerprint
    with pytest.raises(TzooError, match=r"every row is one word.*data\.type=conll"):
        prepare(words, "tags")
    with pytest.raises(TzooError, match=r"no column named 'text'.*data\.type=conll"):
        prepare(table | {"train": write("bare.tsv", written("{word}\t{tag}"))}, "tags")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a O\nb\nc O\n", {}, r"a\.txt:2: has 1 cells"),
        ("a\nb\n", {}, "holds no tags"),
        ("", {}, "holds no tags"),
        ("a O\n", {"label": 2}, "no column '2' for data.label"),
        ("a O\n", {"label": 0}, "both column 0"),
        ("text\tlabel\nShe flew\tO O\nHe ran\tO O\n", {}, r"a\.txt:2: .*data\.type=table"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(write, content, options, message):
    with pytest.raises(TzooError, match=message):
        Conll(train=write("a.txt", content), val=0, **options).examples("tags")
