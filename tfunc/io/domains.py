"""Loads and validates the training and validation images before training starts."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from tfcommon.data.decoding import (
    MAX_DEFAULT_SIZE,
    DecodedScans,
    decode_into_cache,
    plan_preprocessing,
)
from tfcommon.data.loader import ImageLoader
from tfcommon.data.preprocessing import Preprocessing
from tfcommon.data.splits import find_placeholders
from tfcommon.errors import InputError, format_count
from tfcommon.io.scan import Source
from tfcommon.progress import Progress
from tfcommon.runs.fingerprint import DataFingerprint
from tfcommon.runs.id_spellings import list_spellings
from tfcommon.types import Array
from tfunc.data.volumes import Volumes
from tfunc.io.domain import Domain, load_domain, note_single_subject
from tfunc.io.domain_checks import require_distinct_images, require_pair_order
from tfunc.io.pair_decoding import DecodedPairs, Pair, decode_pairs, list_resampled_targets
from tfunc.io.scan_lists import (
    PairLists,
    PairLocations,
    ScanList,
    ScanLocation,
    list_pairs,
    list_scans,
)
from tfunc.recipes import Recipe

_MIN_IMAGE_COUNT = 4
_MAX_NATIVE_SIZE = 1024
_MAX_VALIDATION_PAIRS = 256
_HELD_OUT_FRACTION = 0.15
_HELD_OUT_SUBJECT_RANGE = 3, _MAX_VALIDATION_PAIRS
_MIN_SUBJECTS_TO_HOLD_OUT = 8


@dataclass(frozen=True)
class Domains:
    """The data of a run.

    Attributes:
        source, target: The training images of each domain.
        paired: The training pairs, frame for frame.
        held_out: The validation pairs, frame for frame.
        preprocessing: What all frames have undergone.
        source_scans: The files of `source`, and any that were excluded from it.
        held_out_scans: The files of `held_out`.
        is_fully_paired: Whether `source` and `target` are the two sides of `paired`.
    """

    source: Domain
    target: Domain
    paired: tuple[Domain, Domain] | None
    held_out: tuple[Domain, Domain] | None
    preprocessing: Preprocessing
    source_scans: ScanList
    held_out_scans: PairLists | None
    is_fully_paired: bool

    @cached_property
    def validation(self) -> tuple[Volumes, Volumes] | None:
        """An evenly spaced subset of `held_out`, which is evaluated after each epoch."""
        if not self.held_out:
            return None
        source, target = (d.volumes.select_evenly(_MAX_VALIDATION_PAIRS) for d in self.held_out)
        return source, target

    def get_context_slices(self, recipe: Recipe) -> int:
        """The neighbours on either side of a slice that a model of `recipe` should see."""
        has_volumes = self.source.volumes.has_neighbors and self.target.volumes.has_neighbors
        return recipe.context_slices if recipe.is_local and has_volumes else 0

    @property
    def _training_domains(self) -> list[Domain]:
        return [self.source, self.target, *(self.paired or ())]

    @property
    def training_identities(self) -> DataFingerprint:
        return DataFingerprint.from_identities(
            identities for domain in self._training_domains for identities in domain.identities
        )

    @property
    def fingerprint(self) -> str:
        pixel_digests = [domain.digests for domain in self._training_domains]
        digest = hashlib.sha256(repr(pixel_digests).encode())
        for side in self.validation or ():
            digest.update(side[:].tobytes())
        return digest.hexdigest()

    @property
    def counts(self) -> dict[str, int]:
        return {
            "source": len(self.source.frames),
            "target": len(self.target.frames),
            "source_subjects": len(set(self.source.subjects)),
            "target_subjects": len(set(self.target.subjects)),
            "training_pairs": len(self.paired[0].frames) if self.paired else 0,
            "validation_pairs": len(self.validation[0]) if self.validation else 0,
        }


@dataclass(frozen=True)
class _PairSet:
    """Some of the pairs of `decoded`, and the subject index of each."""

    decoded: DecodedPairs
    pairs: list[Pair]
    subject_ids: Array

    @classmethod
    def from_pairs(cls, decoded: DecodedPairs, pairs: list[Pair], empty_message: str) -> _PairSet:
        if not (pairs := [pair for pair in pairs if pair.frame_indices]):
            raise InputError(empty_message)
        return cls(decoded, pairs, decoded.number_subjects(pairs))

    def select_subset(self, mask: Array) -> _PairSet:
        return _PairSet(self.decoded, list(compress(self.pairs, mask)), self.subject_ids[mask])

    @cached_property
    def domains(self) -> tuple[Domain, Domain]:
        return self.decoded.make_domains(self.pairs, self.subject_ids)


def load_domains(
    source: ScanLocation | None,
    target: ScanLocation | None,
    validation: PairLocations | None,
    paired: PairLocations | None,
    recipe: Recipe,
    loader: ImageLoader,
) -> Domains:
    """Reads both domains and any pairs, and removes validation subjects from the training data.

    Without `source` and `target`, the sides of `paired` are the domains. Fully paired data without
    `validation` gives up some of its subjects for that purpose.
    """
    validation_scans, paired_scans = (
        list_pairs(*locations, loader) if locations else None for locations in (validation, paired)
    )
    if source and target:
        scans = list_scans(source, loader), list_scans(target, loader)
    elif paired_scans and not (source or target):
        scans = paired_scans
    else:
        raise InputError("Give both SOURCE and TARGET, or neither and --pairs.")
    datasets: list[Sequence[Source]] = [side.sources for side in scans]
    is_fully_paired = False
    if paired_scans and all(map(_has_same_files, scans, paired_scans, strict=True)):
        is_fully_paired, datasets[1] = True, list_resampled_targets(paired_scans)
    preprocessing, frames_per_scan = plan_preprocessing(
        [(side.root, sources) for side, sources in zip(scans, datasets, strict=True)],
        loader,
        recipe.size,
        by_spacing=True,
        max_default_size=_MAX_NATIVE_SIZE if recipe.is_local else MAX_DEFAULT_SIZE,
    )
    decoded_domains = [
        decode_into_cache(side.sources, side.root, preprocessing, loader, frames_per_scan)
        for side in (() if is_fully_paired else scans)
    ]
    decoded_validation, decoded_paired = (
        decode_pairs(pair_scans, preprocessing, loader, frames_per_scan) if pair_scans else None
        for pair_scans in (validation_scans, paired_scans)
    )
    loader.report_failures()
    placeholder_ids = _find_placeholder_ids(decoded_domains, [decoded_validation, decoded_paired])
    held_out = training = None
    reserved_ids: set[str] = set()
    if decoded_validation:
        pairs = decoded_validation.list_pairs(placeholder_ids)
        message = f"No validation pair can be used. Check {decoded_validation.scans[0]}."
        held_out = _PairSet.from_pairs(decoded_validation, pairs, message)
        reserved_ids = {identity for pair in pairs for identity in pair.all_identities}
        reserved_ids |= {text for identity in reserved_ids for text in list_spellings(identity)}
    if decoded_paired:
        training = _select_training_pairs(
            decoded_paired, reserved_ids, placeholder_ids, loader.progress
        )
    if training and is_fully_paired:
        if not held_out:
            training, held_out = _hold_out_subjects(training, loader.progress)
        domains: Sequence[Domain] = training.domains
        note_single_subject(scans[0], domains[0], loader.progress)
    else:
        domains = [
            load_domain(side, decoded, loader.progress, reserved_ids, placeholder_ids)
            for side, decoded in zip(scans, decoded_domains, strict=True)
        ]
    _require_trainable(scans, domains)
    for option, locations, pair_set in [
        ("--val", validation, held_out),
        ("--paired", paired, training),
    ]:
        if locations and pair_set:
            require_distinct_images(locations, *(side.digests for side in pair_set.domains))
            pair_frames = [side.frames for side in pair_set.domains]
            require_pair_order(option, locations, pair_frames, [side.frames for side in domains])
    return Domains(
        domains[0],
        domains[1],
        training.domains if training else None,
        held_out.domains if held_out else None,
        preprocessing,
        scans[0],
        held_out.decoded.select_scans(held_out.pairs) if held_out else None,
        is_fully_paired,
    )


def _has_same_files(first: ScanList, second: ScanList) -> bool:
    first_files, second_files = (
        {(os.path.realpath(source.files[0]), source.frames) for source in scans.sources}
        for scans in (first, second)
    )
    return first_files == second_files


def _find_placeholder_ids(
    domains: Sequence[DecodedScans], pair_sets: Sequence[DecodedPairs | None]
) -> set[str]:
    sides = [*domains, *(side for pairs in pair_sets if pairs for side in pairs.sides)]
    return find_placeholders([scan.patient for side in sides for scan in side.metadata if scan])


def _require_trainable(scans: PairLists, domains: Sequence[Domain]) -> None:
    for side, domain in zip(scans, domains, strict=True):
        if len(domain.frames) < _MIN_IMAGE_COUNT:
            raise InputError(
                f"{side} needs at least {_MIN_IMAGE_COUNT} different images to train on."
            )
    require_distinct_images(scans, domains[0].digests, domains[1].digests)


def _select_training_pairs(
    decoded: DecodedPairs,
    reserved_ids: set[str],
    placeholder_ids: Collection[str],
    progress: Progress,
) -> _PairSet:
    pairs = decoded.list_pairs(placeholder_ids)
    kept_pairs = [pair for pair in pairs if reserved_ids.isdisjoint(pair.all_identities)]
    if dropped_count := len(pairs) - len(kept_pairs):
        progress.note(
            f"{format_count(dropped_count, 'pair')} of validation subjects excluded from training."
        )
    message = (
        "No pair is left to train on: they are blank, or are validation pairs too. Give the "
        "training pairs and the validation pairs different subjects."
    )
    return _PairSet.from_pairs(decoded, kept_pairs, message)


def _hold_out_subjects(pair_set: _PairSet, progress: Progress) -> tuple[_PairSet, _PairSet | None]:
    """Splits off validation subjects by pixel digest, so that no seed or row order changes them."""
    digest_order = np.argsort([pair.identities[0][0] for pair in pair_set.pairs], stable=True)
    subjects = list(dict.fromkeys(pair_set.subject_ids[digest_order]))
    if len(subjects) < _MIN_SUBJECTS_TO_HOLD_OUT:
        progress.note(
            f"The pairs have {format_count(len(subjects), 'subject')}, and holding some out to "
            f"calibrate on needs {_MIN_SUBJECTS_TO_HOLD_OUT}. Add subjects, or give --val-pairs."
        )
        return pair_set, None
    count = int(np.clip(round(_HELD_OUT_FRACTION * len(subjects)), *_HELD_OUT_SUBJECT_RANGE))
    progress.note(
        f"Holding out {count} of {len(subjects):,} subjects, to select the epoch and to calibrate."
    )
    is_held_out = np.isin(pair_set.subject_ids, subjects[:count])
    return pair_set.select_subset(~is_held_out), pair_set.select_subset(is_held_out)
