import json

import pytest

from tzoo.core.errors import TzooError
from tzoo.core.outputs import COMPARISON, RUN, Output

PAGE = Output("a page", lambda path: [path.name] * path.read_text().startswith("ours"))
FOLDER = Output("a bundle", lambda path: json.loads((path / "list").read_text()), is_folder=True)


def write(output, path, text="ours"):
    with output.writing(path) as draft:
        if output.is_folder:
            (draft / "list").write_text('["list"]')
        else:
            draft.write_text(text)


def test_a_file_replaces_only_an_earlier_one_of_its_kind(tmp_path):
    write(PAGE, tmp_path / "a")
    write(PAGE, tmp_path / "a", "ours, again")
    assert (tmp_path / "a").read_text() == "ours, again"
    for content in (b"theirs", b"\xff\xfe"):
        (tmp_path / "b").write_bytes(content)
        with pytest.raises(TzooError, match="is not a page"):
            write(PAGE, tmp_path / "b")
        assert (tmp_path / "b").read_bytes() == content


def test_a_folder_is_replaced_only_if_it_holds_nothing_else(tmp_path):
    write(FOLDER, tmp_path / "a")
    write(FOLDER, tmp_path / "a")
    (tmp_path / "a/notes.txt").write_text("mine")
    with pytest.raises(TzooError, match=r"holds 'notes\.txt'"):
        write(FOLDER, tmp_path / "a")
    with pytest.raises(TzooError, match="is a file"):
        write(FOLDER, tmp_path / "a/notes.txt")
    with pytest.raises(TzooError, match="is a folder"):
        write(PAGE, tmp_path / "a")


@pytest.mark.parametrize("workspace", [RUN, COMPARISON], ids=lambda each: each.what)
def test_nothing_else_writes_the_files_of_a_run_or_comparison(tmp_path, workspace):
    (tmp_path / workspace.marker).write_text(json.dumps(dict.fromkeys(["format", *workspace.keys])))
    (tmp_path / "link").symlink_to(tmp_path)
    for name in (*workspace.names, f"link/{workspace.names[0]}/inner"):
        with pytest.raises(TzooError, match=f"belongs to the {workspace.what}"):
            write(FOLDER, tmp_path / name)
    write(FOLDER, tmp_path / "int8")


@pytest.mark.parametrize("workspace", [RUN, COMPARISON], ids=lambda each: each.what)
def test_a_workspace_shares_a_folder_only_with_files_of_other_names(tmp_path, workspace):
    (tmp_path / "notes.txt").write_text("mine")
    workspace.check(tmp_path)
    for name in (workspace.marker, *workspace.names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
        with pytest.raises(TzooError, match=f"overwrite its {name}"):
            workspace.check(tmp_path)
        (tmp_path / name).unlink()
