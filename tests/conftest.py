"""Fixtures and pytest hooks that all tests share."""

import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from vqaflow.data.sources import scenes
from vqaflow.stages.directories import SceneDirectory

from tests.support import checkouts, clusters

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

NO_REAL_DATA = "VQAFLOW_TEST_DATA does not name a directory of real data"


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail each skipped test, unless it lacks real data")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use `real_data` as slow: that data is not distributed, so `make test` must not need it."""
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unexpected_skip((yield), collector.config)


def fail_unexpected_skip(report, config):
    if report.skipped and config.getoption("fail_on_skip") and NO_REAL_DATA not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Unexpected skip: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("VQAFLOW_TEST_DATA"):
        pytest.skip(NO_REAL_DATA)
    return Path(os.environ["VQAFLOW_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def scene_files(tmp_path_factory):
    """A directory with 90 generated scenes in the VQA v2 format. A test must copy it before changing it."""
    directory = tmp_path_factory.mktemp("scenes")
    scenes.write_scene_dataset(SceneDirectory(directory), image_count=90, seed=0)
    return directory


@pytest.fixture(scope="session")
def finished_checkout(tmp_path_factory):
    """A read-only checkout with a finished study. One xdist worker runs the study, and all workers share it."""
    worker_directory = tmp_path_factory.getbasetemp()
    shared_directory = worker_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else worker_directory
    shared, outputs_path = checkouts.Checkout(shared_directory / "first"), shared_directory / "first.json"
    with FileLock(shared_directory / "first.lock"):
        if not outputs_path.exists():
            checkouts.copy_checkout(shared.directory).write_config()
            outputs_path.write_text(json.dumps([shared.run_command("snakemake", "-c2").output for _ in range(2)]))
    shared.output, shared.rerun_output = json.loads(outputs_path.read_text())
    return shared


@pytest.fixture
def checkout(finished_checkout, tmp_path):
    """A writable copy of `finished_checkout`, at a path that contains a space and a quote."""
    return checkouts.Checkout(shutil.copytree(finished_checkout.directory, tmp_path / "Ann's copy", symlinks=True))


@pytest.fixture
def on_cluster(tmp_path, tmp_path_factory):
    with clusters.start_cluster(tmp_path, tmp_path_factory.getbasetemp()) as run:
        yield run


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("there is no Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])
