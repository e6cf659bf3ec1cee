"""Programs that some tests need beyond Python, make, a C compiler and a shell's usual commands."""

import os
import shutil

import pytest

# Set by .ci/run, which installs them all.
ALL_INSTALLED = "POLARPULSE_ALL_PROGRAMS"


def needs(*names):
    """A mark for a test that runs these programs. Where all should be installed, it skips nothing."""
    missing = [name for name in names if not shutil.which(name)]
    skips = bool(missing) and not os.environ.get(ALL_INSTALLED)
    return pytest.mark.skipif(skips, reason=f"not installed: {', '.join(missing)}")


def need(*names):
    """The path of the first. If any is missing a fixture skips, or fails where all should be installed."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get(ALL_INSTALLED) else pytest.skip)(
            f"not installed: {', '.join(missing)}"
        )
    return shutil.which(names[0])
