"""A mock GPU, whose tensors report the device cuda:0 but hold CPU values. docs/gpu.md lists its limits.

`install_fake_cuda` patches torch irreversibly, so it needs its own process: `python -m pytest -p tests.pretend_cuda`.
"""

from tests.pretend_cuda import driver, libraries, tensors


def install_fake_cuda():
    driver.install_fake_driver()
    tensors.install_fake_tensors()
    libraries.install_fake_kernels()


def pytest_configure():
    install_fake_cuda()
