import hashlib
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfcommon.runs.fingerprint import DataFingerprint, key_format_1_fingerprints
from tfcommon.runs.id_secret import SECRET_VARIABLE, read_or_create_secret

ROWS = [["pixels abc", "patient 009000099"], ["pixels def", "header 1234567", "sub-01"]]


def build_format_1_json(identities, salt="0" * 32):
    hashes = [
        hashlib.blake2b(identity.encode(), key=salt.encode(), digest_size=10).hexdigest()
        for identity in identities
    ]
    return {"salt": salt, "hashes": sorted(hashes)}


def build_fingerprints(identity):
    """A new fingerprint, a format-1 one, and a format-1 one that was keyed later."""
    format_1 = build_format_1_json(["pixels abc", identity])
    stored = [DataFingerprint.from_identities([["pixels abc", identity]]).to_json(), format_1]
    return map(DataFingerprint.from_json, [*stored, key_format_1_fingerprints(format_1)])


@pytest.mark.parametrize(
    "spelling",
    [
        *("009000099", "9000099.0", "9000099,00", "9,000,099", "9.000.099", "9 000 099"),
        *("9'000'099", "9\u2019000\u2019099", "90,00,099", "9,000,099.00"),
    ],
)
def test_near_matches_are_found_in_both_directions(spelling):
    for stored, typed in [(spelling, "9000099"), ("9000099", spelling), ("09000099", spelling)]:
        for fingerprint in build_fingerprints(f"patient {stored}"):
            assert fingerprint.matches_any([f"patient {stored}"])
            assert not fingerprint.matches_any([f"patient {typed}"])
            expected = f'"{typed}" (in the run: "{stored}")'
            assert fingerprint.find_near_match(["pixels new", f"patient {typed}"]) == expected


@pytest.mark.parametrize("stored", ["1e+05", "'0100000", '="0100000"', "000,100,000", "100\xa0000"])
def test_a_new_fingerprint_matches_uncommon_stored_spellings(stored):
    assert (
        DataFingerprint.from_identities([[f"study {stored}"]]).find_near_match(["study 100000"])
        == '"100000"'
    )


@given(st.integers(1, 10**17), st.integers(1, 20))
def test_only_the_same_integer_of_the_same_kind_is_a_near_match(number, width):
    for fingerprint in build_fingerprints(f"patient {number:0{width}}"):
        assert fingerprint.matches_any_spelling([f"patient {number:,}"])
        others = [number + 1, number * 10, f"{number}.5", f"p{number}", f"-{number}"]
        assert not fingerprint.matches_any_spelling([f"patient {other}" for other in others])
        assert not fingerprint.matches_any_spelling([f"study {number}"])


@pytest.mark.parametrize("other_secret", [None, "", "f" * 64])
def test_without_the_secret_only_pixels_are_checked(tmp_path, monkeypatch, other_secret):
    stored = DataFingerprint.from_identities(ROWS).to_json()
    ids = [identity for row in ROWS for identity in row[1:]]
    assert all(DataFingerprint.from_json(stored).matches_any([identity]) for identity in ids)
    assert DataFingerprint.from_json(stored).describe_missing_secret() is None
    guesses = build_format_1_json([*ids, "patient:9000099"], stored["salt"])["hashes"]
    assert not [guess for guess in guesses if guess in json.dumps(stored)]
    assert read_or_create_secret().decode() not in json.dumps(stored)

    monkeypatch.setenv(SECRET_VARIABLE, str(tmp_path / "secret"))
    if other_secret is not None:
        (tmp_path / "secret").write_text(other_secret)
    copy = DataFingerprint.from_json(stored)
    assert copy.matches_any(["pixels abc"]) and not copy.matches_any_spelling(ids)
    assert "pixels only" in copy.describe_missing_secret()


def test_concurrent_callers_create_one_private_secret(tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, str(path := tmp_path / "new" / "secret"))
    with ThreadPoolExecutor(8) as pool:
        secrets = set(pool.map(lambda _: read_or_create_secret(), range(8)))
    assert secrets == {path.read_bytes().strip()} and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_an_unwritable_secret_loses_no_run_and_discloses_no_id(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(SECRET_VARIABLE, str(tmp_path / "file" / "secret"))
    with pytest.warns(UserWarning, match=SECRET_VARIABLE):
        fingerprint = DataFingerprint.from_json(DataFingerprint.from_identities(ROWS).to_json())
    assert fingerprint.matches_any(["pixels abc"]) and not fingerprint.matches_any(
        ["patient 009000099"]
    )
    assert "pixels only" in fingerprint.describe_missing_secret()
    record = {"trained_on": build_format_1_json(["patient 7"])}
    assert key_format_1_fingerprints(record) == record


def test_every_format_1_fingerprint_of_a_record_is_keyed_once(tmp_path, monkeypatch):
    format_1 = build_format_1_json(["patient 7"])
    record = {"trained_on": format_1, "selection": {"chosen_on": format_1, "wins": 1}, "seed": 0}
    keyed = key_format_1_fingerprints(record)
    assert (
        format_1["hashes"][0] not in json.dumps(keyed) and key_format_1_fingerprints(keyed) == keyed
    )
    assert DataFingerprint.from_json(keyed["selection"]["chosen_on"]).matches_any(["patient 7"])
    assert (keyed["seed"], keyed["selection"]["wins"]) == (0, 1)
    monkeypatch.setenv(SECRET_VARIABLE, str(tmp_path / "secret"))
    assert (
        "by id or by pixels"
        in DataFingerprint.from_json(keyed["trained_on"]).describe_missing_secret()
    )
