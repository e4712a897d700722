"""The kernels build for each kind of card, within its shared memory."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def build(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.offline", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return {line.split()[0] for line in result.stdout.splitlines()}


@pytest.mark.parametrize("card", ["sm_75", "sm_86", "sm_90", "gfx1100"])
def test_each_kernel_builds(card):
    assert len(build(card)) == 16


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_75", "sm_86", "sm_90", "gfx1100"])
def test_each_form_and_size_builds(card):
    assert len(build(card, "--all")) == 16
