"""The `--fail-on-skip` option of pytest, which CI uses."""

import sys

from tests.support import studies

SKIPPING_TESTS = """
import pytest

def test_without_data(real_data): pass
def test_skipped_in_its_body(): pytest.skip("no tool")

@pytest.mark.skipif(True, reason="no tool")
def test_skipped_by_a_marker(): pass
"""


def test_fail_on_skip_allows_only_missing_real_data(tmp_path):
    (tmp_path / "test_skipping.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('an_absent_module')\n")
    options = ["-p", "tests.conftest", "--fail-on-skip", "--continue-on-collection-errors"]
    env = studies.build_environment(PYTHONPATH=str(studies.REPOSITORY_ROOT), VQAFLOW_TEST_DATA="")
    process = studies.run_command(sys.executable, "-m", "pytest", *options, cwd=tmp_path, env=env, check=False)
    assert "1 failed, 1 skipped" in process.output
    assert "2 errors" in process.output
