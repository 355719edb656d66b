"""Runs the GPU tests on the mock device, in a subprocess because the mock patches torch irreversibly."""

import sys

import pytest

from tests.support import studies

TEST_FILES = ["tests/gpu/test_gpu.py", "tests/gpu/test_kernel_launches.py"]
CORE_CASES = "(test_step_updates and lp_focal and bfloat16) or test_gpu_logits or test_injected_error"


@pytest.mark.parametrize(
    "selection", [CORE_CASES, pytest.param(f"not ({CORE_CASES})", marks=pytest.mark.slow)], ids=["core", "rest"]
)
def test_gpu_tests_pass_on_mock_device(tmp_path, selection):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "tests.pretend_cuda", "--basetemp", tmp_path]
    command = [sys.executable, "-m", "pytest", *options, "-k", selection, *TEST_FILES]
    assert "skipped" not in studies.run_command(*command, cwd=studies.REPOSITORY_ROOT).output
