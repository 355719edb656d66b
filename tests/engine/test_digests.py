"""Which changes to a module change its digest."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow.engine import syntax
from vqaflow.engine.codebase import Codebase, SourceModule

from tests.support import studies

CONSTANTS = st.none() | st.booleans() | st.integers(0) | st.floats(0, allow_infinity=False) | st.text()
SAMPLE_PATH = studies.REPOSITORY_ROOT / "tests/samples/every_statement.txt"
SAMPLE_DIGEST = "61682c85fa9b5be6"  # computed by vqaflow 0.2.0 under Python 3.11
# syntax.py imports only the standard library, so an interpreter without vqaflow's dependencies can run it.
PRINT_DIGEST_SCRIPT = """
import ast, hashlib, json, runpy, sys
syntax = runpy.run_path(sys.argv[1])
tree = syntax["strip_nonfunctional_code"](ast.parse(sys.stdin.buffer.read()), lambda module: False)
print(hashlib.sha256(json.dumps(syntax["serialize_syntax_tree"](tree), sort_keys=True).encode()).hexdigest()[:16])
"""


def serialize_functional_code(source):
    """Return the value that the digest of `source` is computed from, with the module `errors` excluded."""
    tree = SourceModule("m", source, Path("m.py")).parse()
    return syntax.serialize_syntax_tree(syntax.strip_nonfunctional_code(tree, "errors".__eq__))


@given(first=CONSTANTS, second=CONSTANTS, comment=st.text(st.characters(categories=["L", "Zs"])))
def test_digest_depends_on_constants_but_not_on_comments_or_docstrings(first, second, comment):
    uncommented = serialize_functional_code(f"def f():\n return {first!r}")
    commented = serialize_functional_code(f"# {comment}\ndef f( ):\n    {comment!r}\n\n    return ({second!r})")
    assert (uncommented == commented) == (repr(first) == repr(second))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from typing import Any\ndef f(x: Any) -> Any: y: Any = x", "def f(x: int): y = x"),
        ("raise ValueError('a')", "raise ValueError(f'b {x}' + g(y))"),
        ("assert x, 'a'", "assert x"),
        ("x = 1", "x = 1\nlog.info('a %d', len(x))\nprint(f'{x.item():.2f}', file=sys.stderr)"),
        ("from errors import mark\nx = mark('a')", "from errors import mark, quote\nx = mark(f'b {quote(y)}')"),
    ],
)
def test_nonfunctional_edit_preserves_the_digest(before, after):
    assert serialize_functional_code(before) == serialize_functional_code(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("class S:\n x: int = 1", "class S:\n x: float = 1"),
        ("@torch.jit.script\ndef f(x: int): return x", "@torch.jit.script\ndef f(x: float): return x"),
        ("raise Stop(1)", "raise Stop(2)"),
        ("raise ValueError('a')", "raise KeyError('a')"),
        ("print('a', file=out)", "print('b', file=out)"),
        ("x = 1", "x = 1\nprint(torch.rand(1))"),
        ("x = 1", "x = 1\nprint(f'{torch.rand(1).item()}')"),
        ("x = 1", "x = 1\nprint('a', end=next(rows))"),
        ("x = 1", "x = 1\nprint(*rows)"),
        ("x = mark('a')", "x = mark('b')"),
        ("x = 1", "import patches\nx = 1"),
    ],
)
def test_functional_edit_changes_the_digest(before, after):
    assert serialize_functional_code(before) != serialize_functional_code(after)


def compute_sample_digest(python):
    with SAMPLE_PATH.open("rb") as source:
        return studies.run_command(
            python, "-c", PRINT_DIGEST_SCRIPT, syntax.__file__, cwd="/", stdin=source
        ).stdout.strip()


def find_other_interpreters():
    """Return one working interpreter for each other Python version from 3.11 on. pyenv's shims may not work."""
    interpreters = {}
    for minor in set(range(11, sys.version_info.minor + 3)) - {sys.version_info.minor}:
        for path in filter(None, (shutil.which(f"python3.{minor}", path=search) for search in (None, "/usr/bin"))):
            if subprocess.run([path, "--version"], cwd="/", capture_output=True).returncode == 0:
                interpreters[minor] = path
    return list(interpreters.values())


def test_digest_matches_release_0_2_under_python_3_11():
    assert compute_sample_digest(sys.executable) == SAMPLE_DIGEST


def test_digest_is_equal_under_other_python_versions():
    interpreters = find_other_interpreters()
    if not interpreters:
        pytest.skip("no other Python version is installed")
    assert {path: compute_sample_digest(path) for path in interpreters} == dict.fromkeys(interpreters, SAMPLE_DIGEST)


def test_cached_digests_follow_an_edit_and_survive_a_corrupt_or_unwritable_cache(tmp_path):
    package, cache_directory = tmp_path / "package", tmp_path / "cache"
    package.mkdir()

    def compute_digests(helper_source, cache_directory):
        (package / "loss.py").write_text("from vqaflow.helper import report\nreport('text')\n")
        (package / "helper.py").write_text(helper_source)
        return Codebase(package, cache_directory).compute_module_digests(["vqaflow.loss"])

    # The last source excludes the helper from digests, which changes the digest of the unchanged loss.py.
    sources = ["report = 1\n", "report = 2\n", "report = 2\n__identity__ = False\n"]
    unwritable_directory = package / "loss.py/cache"
    expected = [compute_digests(source, unwritable_directory) for source in sources]
    assert expected[0] != expected[1]
    assert expected[1]["vqaflow.loss"] != expected[2]["vqaflow.loss"]
    assert [compute_digests(source, cache_directory) for source in 2 * sources] == 2 * expected
    entries = list(cache_directory.iterdir())
    assert len(entries) == 4
    for entry in entries:
        entry.write_text("{")
    assert [compute_digests(source, cache_directory) for source in sources] == expected
