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
    "first.bio": (written("{tag}\t{word}"), {}),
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
        ("1 a O\n2 b O\n1 c O\n2 d O\n", {}, "column 0 changes with almost every word"),
        ("".join(f"NN w{n}\n" for n in range(60)), {}, "data.text=1 and data.label=0"),
        ("a O\n", {"label": 2}, "no column '2' for data.label"),
        ("a O\n", {"label": 0}, "both column 0"),
        ("text\tlabel\nShe flew\tO O\nHe ran\tO O\n", {}, r"a\.txt:2: .*data\.type=table"),
    ],
)
def test_a_faulty_file_is_refused_with_its_line(write, content, options, message):
    with pytest.raises(TzooError, match=message):
        Conll(train=write("a.txt", content), val=0, **options).examples("tags")


@pytest.mark.parametrize(
    "content",
    [
        "sentence_id,words,labels\n0,a,O\n0,b,B-X\n1,c,O\n1,d,O\n",
        "words,labels,sentence_id\na,O,0\nb,B-X,0\nc,O,1\nd,O,1\n",
        "Sentence #,Word,POS,Tag\nSentence: 1,a,NN,O\n,b,NN,B-X\nSentence: 2,c,NN,O\n,d,NN,O\n",
        "0,a,O\n0,b,B-X\n1,c,O\n1,d,O\n",
    ],
)
def test_a_column_of_ids_parts_the_sentences(write, content):
    rows = Conll(train=write("a.csv", content), val=0).examples("tags")["train"]
    assert [row[:2] for row in rows] == [(("a b",), ("O", "B-X")), (("c d",), ("O", "O"))]


@pytest.mark.parametrize(("format", "labels"), [(2, ("0", "1")), (1, ("-100", "0", "1"))])
def test_the_tag_that_torch_ignores_is_no_class(prepare, write, format, labels):
    file = write("a.jsonl", '{"text": ["a", "b", "c"], "label": [0, -100, 1]}')
    data = prepare({"type": "table", "train": file, "val": 0}, "tags", format=format)
    assert data.labels == labels
