"""Choosing what computes, on a machine whose GPUs are hidden."""

import re
import shutil
import subprocess

import pytest
from harness import BINARY, TINY, millrace, refusal

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "VK_ICD_FILENAMES": "/none.json", "VK_DRIVER_FILES": "/none.json"}
RUN = ["run", "--model-root", TINY, "--prompt-ids", "5,6", "--max-new", 1]


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:7", "vulkan", "vulkan:1"])
def test_a_gpu_that_was_asked_for_and_is_absent_is_an_error(device):
    assert re.search(f"'{device}' cannot be used, since .+ --device cpu", refusal(*RUN, "--device", device, env=NO_GPU))


@pytest.mark.parametrize(
    "device", ["cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "gpu", "cpu,", "auto,cpu", "vulkan:", "cpu:0"]
)
def test_a_misspelt_device_gets_the_choices(device):
    assert "auto, or one or more of cpu, cuda, cuda:N, vulkan and vulkan:N" in refusal(
        *RUN, "--device", device, env=NO_GPU
    )


def test_auto_says_why_it_chose_the_cpu():
    assert re.search(rb"layers on .+, since .*(NVIDIA|CUDA)", millrace(*RUN, "--stats", env=NO_GPU).stderr)
    assert b", since " not in millrace(*RUN, "--stats", "--device", "cpu").stderr


def test_the_program_needs_no_vulkan_loader_to_start():
    assert b"vulkan" not in subprocess.check_output(
        ["otool", "-L", BINARY] if shutil.which("otool") else ["ldd", BINARY]
    )


def test_the_default_build_has_code_for_every_rtx_series():
    """A driver that is older than the toolkit cannot make it from PTX."""
    commands = (BINARY.parent / "compile_commands.json").read_text()
    cache = (BINARY.parent / "CMakeCache.txt").read_text()
    if " -x cu " not in commands or "\nCMAKE_CUDA_ARCHITECTURES:" in cache or not shutil.which("cuobjdump"):
        pytest.skip("this is no default build with CUDA")
    if b"sm_120" not in subprocess.check_output(["nvcc", "--list-gpu-code"]):
        pytest.skip("this CUDA is older than those cards")
    compiled = subprocess.check_output(["cuobjdump", "--list-elf", BINARY], text=True)
    assert set(re.findall(r"sm_\d+", compiled)) == {"sm_80", "sm_86", "sm_89", "sm_90", "sm_120"}
