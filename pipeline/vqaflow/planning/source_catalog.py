"""Find source files in `data_dir`, including published features, or plan their download from `config/sources.yaml`."""

from functools import cache, cached_property
from pathlib import Path

from pydantic import Field, PositiveInt

from vqaflow.config.components import ComponentConfig
from vqaflow.config.files import find_config_file
from vqaflow.config.settings import SettingsLayer, read_settings_file
from vqaflow.engine.graph import ResultGraph
from vqaflow.engine.stage import ExternalSource
from vqaflow.errors import UserError
from vqaflow.io.fingerprints import compute_fingerprint, hash_json
from vqaflow.options import Options
from vqaflow.planning import resources
from vqaflow.planning.runs import IMPORTED_EXTRACTOR
from vqaflow.stages.data import DownloadStage
from vqaflow.stages.features import ImportFeaturesStage

JSON_COMPRESSION_RATIO = 16  # estimates the unpacked size of a file that is not downloaded yet

KARPATHY_FILE_TEMPLATE = "karpathy_{}_resnet101_faster_rcnn_genome.tsv{}"
KARPATHY_PARTS = [("train", ".0"), ("train", ".1"), ("val", ""), ("test", "")]
# For each release of the bottom-up features, the alternative sets of files that hold train + val.
TRAINVAL_FILES_BY_RELEASE = {
    "adaptive": [
        ["trainval.zip"],
        ["trainval"],
        [KARPATHY_FILE_TEMPLATE.format(*part) for part in KARPATHY_PARTS],
        ["train.hdf5", "val.hdf5"],
        ["feats/train2014", "feats/val2014"],
        ["coco_extract/train2014", "coco_extract/val2014"],
        ["train2014.tar.gz", "val2014.tar.gz"],
        ["train2014", "val2014"],  # those archives unpacked, unless these are COCO's images
    ],
    "fixed": [
        ["trainval_36.zip"],
        ["trainval_36"],
        ["trainval_resnet101_faster_rcnn_genome_36.tsv"],
        ["train36.hdf5", "val36.hdf5"],
        ["train2014_obj36.zip", "val2014_obj36.zip"],
        ["train2014_obj36.tsv", "val2014_obj36.tsv"],
    ],
}
# The adaptive release's test2015.zip has the same name as COCO's image archive, so it is not searched for.
TEST_FILES_BY_RELEASE = {
    "adaptive": [
        "test2015_resnet101_faster_rcnn_genome.tsv",
        "test2015/test2015_resnet101_faster_rcnn_genome.tsv",  # that archive unpacked
        "test2015.hdf5",
        "feats/test2015",
        "coco_extract/test2015",
        "test2015.tar.gz",
        "test2015",
    ],
    "fixed": [
        "test2015_36.zip",
        "test2015_36",
        "test2015_resnet101_faster_rcnn_genome_36.tsv",
        "test2015_obj36.zip",
        "test2015_obj36.tsv",
    ],
}
REGION_RANGE_BY_RELEASE = {"adaptive": (10, 100), "fixed": (36, 36)}
FALLBACK_NOTICE_BY_DETECTOR = {
    "visual_genome": "the Visual Genome detector extracts them.",
    "detectron2": "a COCO detector extracts regions. Those do not compare with the papers': "
    "for theirs, set `extractors.bottom_up.detector: visual_genome`.",
}


class DownloadEntry(Options):
    hosts: list[str]
    bytes: PositiveInt
    sha256: list[str] = Field(default=[])
    git_blob: str | None = None
    advice: str | None = None


class DownloadManifest(Options):
    """The schema of `config/sources.yaml`."""

    files: dict[str, DownloadEntry]
    photos: list[str]
    vqa_cp_v2: dict[str, int]


class SourceCatalog:
    def __init__(self, graph: ResultGraph, data_dir: Path) -> None:
        self.graph, self.data_directory, self.pins = graph, data_dir, graph.store.pins
        self.identity_by_digest: dict[str, str] = {}  # of each fingerprinted source, by the digest of its bytes
        self.get_source, self.get_hub_revision = cache(self._fingerprint_source), cache(self._resolve_hub_revision)

    @cached_property
    def download_manifest(self) -> DownloadManifest:
        return read_settings_file(DownloadManifest, find_config_file("sources.yaml"))

    def find_existing(self, *file_names: str) -> ExternalSource | None:
        """Return the first of `file_names` in `data_dir`. The last name may be the archive member that is read."""
        paths = [path for path in map(self.resolve_path, file_names) if path.exists() and not self._is_emptied(path)]
        if not paths:
            return None
        source = self.get_source(paths[0], file_names[-1])
        has_unpacked_copy = paths[0].suffix == ".zip" and len(paths) > 1 and paths[1].is_file()
        if has_unpacked_copy and self.get_source(paths[1]).identity != source.identity:
            raise UserError(f"{paths[1]} differs from its copy in {paths[0].name}. Delete the incorrect one.")
        return source

    def find_existing_or_pinned(self, *file_names: str) -> ExternalSource | None:
        """Return the first of `file_names` that exists, or else the first that was pinned when a job read it."""
        pinned_sources = (self.pins.find_pinned_source(self.resolve_path(name)) for name in file_names)
        return self.find_existing(*file_names) or next(filter(None, pinned_sources), None)

    def find_or_plan_download(self, *file_names: str) -> ExternalSource:
        """Return an existing or pinned source, or plan a download of `file_names[0]`, never over a user's file."""
        name, source = file_names[0], self.find_existing_or_pinned(*file_names)
        is_absent = not source or (source.is_missing and self.is_official_file(source))
        if is_absent and name in self.download_manifest.files:
            stage = self._build_download_stage(name)
            download = self.graph.add_stage(stage, name, resources.estimate_copy_resources(stage.size / 1e6))
            path, identity, size = stage.path, compute_download_identity(stage), stage.size * JSON_COMPRESSION_RATIO
            return ExternalSource(path=path, configured_path=path, identity=identity, size=size, download=download)
        if not source:
            names = " or ".join(file_names)
            raise UserError(f"There is no {names} in {self.data_directory}. Put it there, or set data_dir.")
        return source

    def is_official_file(self, source: ExternalSource) -> bool:
        """Return whether `source` has the identity of a file in the download manifest."""
        downloads = map(self._build_download_stage, self.download_manifest.files)
        return source.identity in map(compute_download_identity, downloads)

    def resolve_path(self, file_name: str) -> Path:
        return (self.data_directory / Path(file_name).expanduser()).absolute()

    def _is_emptied(self, path: Path) -> bool:
        """Return whether `path` is a pinned directory that is now empty, as after `rm images/*` or an unmount."""
        return path.is_dir() and bool(self.pins.find_pinned_source(path)) and not self.get_source(path).files

    def _fingerprint_source(self, path: Path, archive_member: str = "") -> ExternalSource:
        """Return the source at `path`. An archive and its unpacked content share the identity of the first one seen."""
        fingerprint = compute_fingerprint(path, self.graph.store.fingerprint_directory)
        key = f"contents/{fingerprint.digest_by_member.get(archive_member, fingerprint.unpacked_digest)}"
        digest = fingerprint.digest
        pinned = self.pins.get(key) or {"identity": self._find_download_identity(path, digest) or digest}
        self.pins.set(key, pinned)
        self.identity_by_digest[digest] = pinned["identity"]
        return ExternalSource(
            path=fingerprint.path,
            configured_path=path.absolute(),
            identity=pinned["identity"],
            size=fingerprint.unpacked_bytes,
            files=fingerprint.file_count,
            digest=digest,
        )

    def _find_download_identity(self, path: Path, checksum: str) -> str | None:
        """Return the identity that `path` had before its download, or None if `checksum` is not the manifest's."""
        if path.name not in self.download_manifest.files:
            return None
        stage = self._build_download_stage(path.name)
        valid_checksums = stage.sha256 or ([stage.checksum_path.read_text()] if stage.checksum_path.exists() else [])
        return compute_download_identity(stage) if checksum in valid_checksums else None

    def _build_download_stage(self, file_name: str) -> DownloadStage:
        entry = self.download_manifest.files[file_name]
        return DownloadStage(
            path=self.resolve_path(file_name),
            hosts=entry.hosts,
            sha256=entry.sha256,
            git_blob=entry.git_blob,
            advice=entry.advice,
            size=entry.bytes,
        )

    def _resolve_hub_revision(self, model_name: str) -> str | None:
        """Return the Hugging Face revision of `model_name`, which is pinned at its first use."""
        if pinned := self.pins.get(f"hub/{model_name}"):
            return pinned["revision"]
        from vqaflow.features.hub import resolve_hub_revision  # here, because the hub's client is slow to import

        if revision := resolve_hub_revision(model_name):
            self.pins.set(f"hub/{model_name}", {"revision": revision})
        return revision


def compute_download_identity(download: DownloadStage) -> str:
    return download.sha256[0] if download.sha256 else hash_json([download.path.name, download.git_blob])


def resolve_bottom_up_features(
    catalog: SourceCatalog, preferred_release: str, fallback_detector: str
) -> tuple[str, SettingsLayer, str]:
    """Return (extractor name, defaults, notice): import a release in `data_dir`, or else use `fallback_detector`."""
    for release in sorted(TRAINVAL_FILES_BY_RELEASE, key=lambda name: name != preferred_release):
        if names := _select_feature_files(catalog, TRAINVAL_FILES_BY_RELEASE[release]):
            test_names = _select_feature_files(catalog, [[name] for name in TEST_FILES_BY_RELEASE[release]])
            notice = f"Features: the published {release} bottom-up features, {', '.join(names)}."
            return IMPORTED_EXTRACTOR, {"sources": names, "test_sources": test_names, "visual_genome": release}, notice
    min_regions, max_regions = REGION_RANGE_BY_RELEASE[preferred_release]
    fallback_notice = FALLBACK_NOTICE_BY_DETECTOR[fallback_detector]
    notice = f"Features: {catalog.data_directory} has no published bottom-up features, so {fallback_notice}"
    return fallback_detector, {"min_regions": min_regions, "max_regions": max_regions}, notice


def find_missing_test_features(extractor: ComponentConfig | None) -> str | None:
    """Return the default name of the test features, if `extractor` imports a published release without them."""
    if not extractor or extractor.name != IMPORTED_EXTRACTOR or extractor.settings["test_sources"]:
        return None
    release = extractor.settings["visual_genome"]
    return TEST_FILES_BY_RELEASE[release][0] if release else None


def _select_feature_files(catalog: SourceCatalog, file_sets: list[list[str]]) -> list[str]:
    """Return the file set to import, or []. An imported set stays selected if deleted, unless another duplicates it."""

    def is_imported(name: str) -> bool:
        return catalog.pins.has_unit_read_source(ImportFeaturesStage.unit, catalog.resolve_path(name))

    def list_identities(names: list[str]) -> list[str]:
        return [catalog.find_or_plan_download(name).identity for name in names]

    present = [names for names in file_sets if all(_can_contain_features(catalog.resolve_path(name)) for name in names)]
    imported = next((names for names in file_sets if all(map(is_imported, names))), None)
    if not imported:
        return present[0] if present else []
    if imported in present:
        return imported
    return next((names for names in present if list_identities(names) == list_identities(imported)), imported)


def _can_contain_features(path: Path) -> bool:
    """Return whether `path` exists and, if it is named like a COCO image directory, contains .npz files."""
    has_coco_image_name = path.name in ("train2014", "val2014", "test2015")
    return any(path.glob("*.npz")) if has_coco_image_name else path.exists()
