"""Tests of downloads, against an HTTP server on the loopback address."""

import hashlib
import io
import json
import runpy
import shutil
import socket
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock

import pytest
import yaml
from vqaflow.data.file_names import get_annotation_file_names, get_question_file_names
from vqaflow.data.sources import download
from vqaflow.engine.stage import ResultDirectory
from vqaflow.errors import UserError
from vqaflow.scheduler.preflight import list_startup_notices
from vqaflow.stages.data import DownloadStage
from vqaflow.stages.directories import ZooModelDirectory
from vqaflow.stages.features import FetchZooModelStage

from tests.support import studies
from tests.support.vqa_files import save_json

IMAGE_ARCHIVES = ("train2014.zip", "val2014.zip")
VQA_CP_SETTINGS = {"split.kind": "vqa_cp_v2", "blind": True}


class Request(NamedTuple):
    file_name: str
    offset: int


class FaultInjectingHandler(BaseHTTPRequestHandler):
    """Serves /MODE/NAME from `server.files`. MODE is "ok" or selects a failure."""

    def do_GET(self):
        _, mode, name = self.path.split("/", 2)
        offset = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append(Request(name, offset))
        content = b"<html>Sign in</html>" if mode in ("html", "html-as-binary") else self.server.files.get(name)
        if mode == "not-found" or content is None:
            return self.send_error(404)
        if mode == "no-ranges":
            offset = 0
        self.send_response(206 if offset else 200)
        self.send_header("Content-Type", "text/html" if mode == "html" else "application/octet-stream")
        self.send_header("Content-Length", len(content) - offset)
        self.end_headers()
        is_truncated = mode == "truncated" or (mode == "no-ranges" and len(self.server.requests) == 1)
        return self.wfile.write(content[offset : offset + 150_000 if is_truncated else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0,))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultInjectingHandler) as server:
        server.files, server.requests = {}, []
        server.get_url = lambda mode: f"http://127.0.0.1:{server.server_port}/{mode}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def build_zip(member_name="inner/file"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo(member_name), bytes(range(256)) * 1500)
    return buffer.getvalue()


def run_download(server, directory, modes, content, has_checksum=True):
    """Serve `content` from one mirror per item of `modes`, and return the downloaded bytes."""
    server.files["f.zip"] = content
    (directory / "out").mkdir()
    digests = [hashlib.sha256(build_zip()).hexdigest()] if has_checksum else []
    path, hosts = directory / "data/f.zip", list(map(server.get_url, modes))
    stage = DownloadStage(path=path, hosts=hosts, sha256=digests, git_blob=None, advice=None, size=1)
    studies.run_stage(stage, ResultDirectory(directory / "out"))
    assert list(path.parent.iterdir()) == [path]
    return path.read_bytes()


def test_download_resumes_after_dropped_connection(server, tmp_path):
    assert run_download(server, tmp_path, ["truncated"], build_zip()) == build_zip()
    offsets = [request.offset for request in server.requests]
    assert len(offsets) > 2
    assert offsets == sorted(set(offsets))


@pytest.mark.parametrize(
    "modes", [["not-found", "ok"], ["html", "ok"], ["html-as-binary", "ok"], ["no-ranges"]], ids=str
)
def test_download_uses_mirror_or_restarts_after_server_error(server, tmp_path, modes):
    assert run_download(server, tmp_path, modes, build_zip()) == build_zip()


@pytest.mark.parametrize(
    ("mode", "member_name", "has_checksum", "message"),
    [
        ("ok", "another", True, "its SHA-256 is"),
        ("not-found", "a", True, "HTTP 404"),
        ("html", "a", False, "web page"),
        ("html-as-binary", "a", False, "not a complete zip"),
        ("ok", "../outside", False, "points outside the extraction directory"),
    ],
)
def test_failed_download_leaves_no_file(server, tmp_path, mode, member_name, has_checksum, message):
    with pytest.raises(UserError, match=message):
        run_download(server, tmp_path, [mode], build_zip(member_name), has_checksum)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.fixture
def create_config(server, scene_files, tmp_path, monkeypatch):
    """Serve the scenes, list them in the working directory's sources.yaml, and return a config factory."""
    server.files = {path.name: path.read_bytes() for path in scene_files.glob("*.zip")}
    hosts = [server.get_url("ok")]
    files = {
        name: {"hosts": hosts, "bytes": 10**6, "sha256": [hashlib.sha256(content).hexdigest()]}
        for name, content in server.files.items()
    }
    test_ids = json.dumps({f"{image_id}000": "other" for image_id in range(1, 41)}).encode()
    server.files["qid2type_cpv2.json"] = test_ids
    blob_hash = hashlib.sha1(b"blob %d\0%b" % (len(test_ids), test_ids)).hexdigest()
    files["qid2type_cpv2.json"] = {"hosts": hosts, "bytes": 1, "git_blob": blob_hash, "advice": "Use the four files."}
    for archive_name in IMAGE_ARCHIVES:
        with zipfile.ZipFile(scene_files / archive_name) as archive:
            server.files |= {name: archive.read(name) for name in archive.namelist()}
    (tmp_path / "config").mkdir()
    sources = {"files": files, "photos": hosts, "vqa_cp_v2": {"train": 230, "test": 40}}
    (tmp_path / "config/sources.yaml").write_text(yaml.safe_dump(sources))
    monkeypatch.chdir(tmp_path)

    def create_config(overrides=None, data_directory="data"):
        return studies.create_config(data_directory, "results", {"tables": {"main": {}}} | (overrides or {}))

    return create_config


def read_main_table(plan):
    return (plan.study_directory.path / "tables/main.md").read_text()


def test_download_has_same_identity_as_local_copy(create_config, server, scene_files):
    mtimes = {path: path.stat().st_mtime_ns for path in scene_files.iterdir()}
    assert list_startup_notices(studies.Plan(create_config()))[0].startswith("6 MB will be downloaded to data")
    studies.run_study(create_config())
    assert len(server.requests) == 6
    assert studies.list_pending_rules(create_config()) == []
    assert studies.list_pending_rules(create_config(data_directory=scene_files)) == []
    assert {path: path.stat().st_mtime_ns for path in scene_files.iterdir()} == mtimes
    shutil.rmtree("data")
    assert studies.list_pending_rules(create_config({"tables": {"main": {"caption": "new"}}})) == ["page", "tabulate"]


@pytest.mark.slow
def test_extracting_and_deleting_downloaded_archives_changes_no_address(create_config, tmp_path):
    config = create_config({"blind": True})
    studies.write_config(tmp_path, config)
    studies.run_command("vqaflow", "run", "-c2", "read", cwd=tmp_path)
    previous_plan = studies.Plan(create_config({"blind": True, "results_dir": shutil.copytree("results", "copy")}))
    for archive in tmp_path.glob("data/*.zip"):
        shutil.unpack_archive(archive, archive.parent)
        archive.unlink()
    expected = studies.get_only_run(previous_plan).training_directory.address
    assert studies.get_only_run(studies.Plan(config)).training_directory.address == expected


def test_adding_official_image_archives_does_not_invalidate_subset(create_config, scene_files, tmp_path):
    studies.run_study(create_config({"data.images": 20}))
    for name in IMAGE_ARCHIVES:
        shutil.copy(scene_files / name, tmp_path / "data")
    assert studies.list_pending_rules(create_config({"data.images": 20})) == []


def test_blind_study_downloads_no_images(create_config, server):
    studies.run_study(create_config({"blind": True}))
    assert all(request.file_name.startswith("v2_") for request in server.requests)


def test_subset_downloads_only_its_images_and_each_once(create_config, server):
    for image_count in (20, 30):
        studies.run_study(create_config({"data.images": image_count}))
        assert sum(request.file_name.endswith(".jpg") for request in server.requests) == image_count
    assert not any(request.file_name in IMAGE_ARCHIVES for request in server.requests)


def test_error_names_image_that_cannot_be_downloaded(create_config, server):
    del server.files["train2014/COCO_train2014_000000000007.jpg"]
    with pytest.raises(UserError, match="could not be downloaded: 7 "):
        studies.run_study(create_config({"data.images": 90}))


def test_vqa_cp_is_rebuilt_from_its_test_ids(create_config):
    config = create_config(VQA_CP_SETTINGS)
    table = read_main_table(studies.run_study(config))
    assert "official VQA-CP v2" in table
    assert "207 trained on and 40 scored" in table
    assert studies.list_pending_rules(config) == []


def test_pruning_downloads_changes_no_address(create_config, tmp_path):
    config = create_config(VQA_CP_SETTINGS)
    studies.run_study(config)
    studies.write_config(tmp_path, config)
    studies.run_command("vqaflow", "prune", "--yes", "--configfile", "config/config.yaml", cwd=tmp_path)
    assert not list(tmp_path.glob("results/store/download/*"))
    shutil.rmtree(tmp_path / "results/store/_pins")
    assert studies.list_pending_rules(config) == []


def test_vqa_cp_fails_if_test_ids_are_missing_or_wrong(create_config, server, tmp_path):
    del server.files["qid2type_cpv2.json"]
    with pytest.raises(UserError, match="Use the four files"):
        studies.run_study(create_config(VQA_CP_SETTINGS))
    save_json(tmp_path / "data/qid2type_cpv2.json", [1000, 2000])
    with pytest.raises(UserError, match=r"230 training and 40 test questions.*give 268 and 2"):
        studies.run_study(create_config(VQA_CP_SETTINGS))


def test_official_vqa_cp_files_need_no_download(create_config, server, scene_files, tmp_path):
    (tmp_path / "data").mkdir()
    for split, source_split in (("train", "train"), ("test", "val")):
        for key, get_file_names in (("questions", get_question_file_names), ("annotations", get_annotation_file_names)):
            archive_name, member_name = get_file_names(source_split)
            with zipfile.ZipFile(scene_files / archive_name) as archive:
                save_json(tmp_path / f"data/vqacp_v2_{split}_{key}.json", json.loads(archive.read(member_name))[key])
    assert "162 trained on and 90 scored" in read_main_table(studies.run_study(create_config(VQA_CP_SETTINGS)))
    assert server.requests == []


def fetch_model_zoo_weights(monkeypatch, base_url, directory):
    """Run the stage with a mock detectron2 whose model zoo is at `base_url`, and return the weights' bytes."""
    detectron2 = mock.Mock()
    detectron2.model_zoo.get_checkpoint_url = lambda name: base_url + name
    for name in ("detectron2", "detectron2.modeling", "detectron2.structures", "detectron2.utils.file_io"):
        monkeypatch.setitem(sys.modules, name, detectron2)
    # Unlike an import, runpy does not leave the module, which is bound to the mock, in sys.modules.
    fetch_weights = runpy.run_module("vqaflow.features.extractors.faster_rcnn")["fetch_model_zoo_weights"]
    fetch_weights(FetchZooModelStage(name="model.pkl"), output := ZooModelDirectory(directory))
    return output.weights.read_bytes()


def test_model_zoo_download_times_out_and_resumes(server, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        patch.setattr(download, "DOWNLOAD_TIMEOUT_SECONDS", 0.3)
        with pytest.raises(UserError, match=r"model zoo's .*no response"):
            fetch_model_zoo_weights(patch, f"http://127.0.0.1:{unresponsive_socket.getsockname()[1]}/", tmp_path)
    server.files["model.pkl"] = build_zip()
    assert fetch_model_zoo_weights(monkeypatch, server.get_url("truncated"), tmp_path) == build_zip()
