"""Pairs from tables, BIDS datasets and names. Listing does not open the images."""

from pathlib import Path

import pytest

from tfcommon.errors import InputError
from tfunc.workflow import find_pairs


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_files(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def list_paths(*args, **kwargs):
    sources, targets = find_pairs(*args, **kwargs)
    return [(str(a), str(b)) for a, b in zip(sources.sources, targets.sources, strict=True)]


def test_a_table_pairs_by_row_with_paths_relative_to_it():
    create_files("d/x/1.png", "d/x/2.png", "d/y/1.png", "d/y/2.png")
    Path("d/p.csv").write_text(
        "Target;Source;Patient ID\ny/2.png;x\\1.png;A\ny/1.png;x/2.png;a\0\n"
    )
    assert list_paths("d/p.csv") == [("d/x/1.png", "d/y/2.png"), ("d/x/2.png", "d/y/1.png")]
    assert [scan.patient for scan in find_pairs("d/p.csv")[0].sources] == ["a", "a"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t1,target\na.png,b.png", r'no column "source".* Rename the column\.$'),
        ("source,target\na.png,b.png\nc.png,z.png", 'row 3: the target "z.png" does not exist'),
        ("source,target\na.png,", "row 2: the target is empty"),
        ("source,target,patient\na.png,b.png,", "row 2: the patient is empty"),
        ("source,target\na.png,b.png\n./a.png,c.png", "rows 2 and 3: the same source"),
        ("source,target\na.png,b.png\nb.png,c.png", "row 3: the source is listed as a target"),
        ("source,target\na.png,many", "row 2: many holds several scans"),
    ],
)
def test_an_invalid_table_is_refused_by_row(text, message):
    create_files("a.png", "b.png", "c.png", "many/1.png", "many/2.png")
    Path("p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        find_pairs(Path("p.csv"))


def test_an_unused_subject_column_is_reported(notes):
    create_files("a.png", "b.png")
    Path("p.csv").write_text("source,target,SubjectID\na.png,b.png,1")
    find_pairs(Path("p.csv"), progress=notes)
    assert '"SubjectID" is not used' in notes.text


def test_bids_scans_are_paired_within_sessions(notes):
    def get_path(session, entities):
        return f"bids/{session}/anat/{session.replace('/', '_')}_{entities}.nii.gz"

    expected = [
        (get_path(session, source), get_path(session, target))
        for session, source, target in [
            ("sub-1/ses-a", "T1w", "T2w"),
            ("sub-1/ses-b", "acq-mprage_T1w", "acq-space_T2w"),
            ("sub-2", "run-1_T1w", "T2w"),
            ("sub-2", "run-2_T1w", "T2w"),
            ("sub-3", "acq-x_run-01_T1w", "run-1_T2w"),
            ("sub-3", "acq-x_run-02_T1w", "run-2_T2w"),
        ]
    ]
    create_files(*(path for pair in expected for path in pair), "bids/sub-2/anat/sub-2_T2w.json")
    create_files(get_path("sub-1/ses-a", "ce-gad_T1w"), get_path("sub-1/ses-c", "T2w"))
    create_files(*(f"bids/derivatives/sub-9/anat/sub-9_{name}.nii" for name in ("T1w", "T2w")))
    assert list_paths("bids", ("T1w", "T2w"), progress=notes) == expected
    assert "2 scans left out" in notes.text
    create_files(get_path("sub-1/ses-b", "acq-tse_T2w"))
    with pytest.raises(InputError, match=r"acq-tse_T2w\.nii\.gz can be paired in several ways"):
        find_pairs("bids", ("T1w", "T2w"))


def test_suffixes_pair_the_scans_of_one_directory():
    expected = [("d/a_t1.png", "d/a_T2.png"), ("d/b/t1.nii", "d/b/t2.nii")]
    create_files(*expected[0], *expected[1], "d/a_t1ce.png", "d/cat1.png", "d/cat2.png")
    assert list_paths("d", ("_t1", "t2")) == expected
    for suffixes, message in [(None, "--suffixes"), (("t1", "pd"), '0 with "pd"')]:
        with pytest.raises(InputError, match=message):
            find_pairs("d", suffixes)


@pytest.mark.parametrize("suffixes", [("_t1", "_t2"), ("", "-t2w"), ("_pre_t1", "_t2")])
def test_two_directories_are_matched_without_their_suffixes(suffixes):
    expected = [(f"x/{n}{suffixes[0]}.png", f"y/{n}{suffixes[1]}.png") for n in ("1", "10", "1b")]
    create_files(*(path for pair in expected for path in pair))
    assert set(list_paths((Path("x"), Path("y")))) == set(expected)


def test_a_number_is_not_a_suffix():
    create_files("x/a_1.png", "x/b_1.png", "y/a_2.png", "y/b_2.png")
    with pytest.raises(InputError, match="matched by file name"):
        find_pairs((Path("x"), Path("y")))
