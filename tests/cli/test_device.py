"""Choosing what computes, on a machine whose GPUs are hidden."""

import re

import pytest
from harness import TINY, millrace, refusal

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
RUN = ["run", "--model-root", TINY, "--prompt-ids", "5,6", "--max-new", 1]


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:7"])
def test_a_gpu_that_was_asked_for_and_is_absent_is_an_error(device):
    assert re.search(f"'{device}' cannot be used, since .+ --device cpu", refusal(*RUN, "--device", device, env=NO_GPU))


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cuda:1x", "cuda:99999999999", "gpu"])
def test_a_misspelt_device_gets_the_choices(device):
    assert "auto, cpu, cuda or cuda:N" in refusal(*RUN, "--device", device, env=NO_GPU)


def test_auto_says_why_it_chose_the_cpu():
    assert re.search(rb"layers on .+, since .*(NVIDIA|CUDA)", millrace(*RUN, "--stats", env=NO_GPU).stderr)
    assert b", since " not in millrace(*RUN, "--stats", "--device", "cpu").stderr
