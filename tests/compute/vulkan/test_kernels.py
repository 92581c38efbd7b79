"""The Vulkan kernels as drivers get them, and as MoltenVK hands them to Metal."""

import ctypes
import ctypes.util
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BINARY, REPOSITORY

KERNELS = sorted(path.stem for path in (REPOSITORY / "src/compute/vulkan/kernels").glob("*.comp"))
FLOAT_KERNELS = set(KERNELS) - {"gather_best"}
# Each of these has the same result on every GPU.
FLOAT_OPCODES = {"OpFAdd", "OpFSub", "OpFNegate", "OpFOrdLessThan", "OpFOrdGreaterThan"}
BUILT_INS = {"Fma", "FAbs", "UMin", "UMax", "UnpackHalf2x16"}

pytestmark = pytest.mark.skipif("MILLRACE_TEST_VULKAN_GPU" not in os.environ, reason="scripts/test-vulkan runs these")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    written = tmp_path_factory.mktemp("kernels")
    subprocess.run([BINARY.parent / "tests/compute/write-vulkan-kernels"], cwd=written, check=True)
    return written


def output_of(*words):
    return subprocess.check_output(words, text=True)


def metal_of(path):
    return output_of("spirv-cross", "--msl", "--msl-version", "30000", path)


@pytest.mark.parametrize("kernel", KERNELS)
def test_every_float_operation_is_pinned_down(folder, kernel):
    for rules in ["plain", "fused", "metal"]:
        path = folder / f"{kernel}.{rules}.spv"
        subprocess.run(["spirv-val", "--target-env", "vulkan1.2", path], check=True)
        code = output_of("spirv-dis", "--raw-id", path)
        assert re.search(r"OpExecutionMode \S+ SignedZeroInfNanPreserve 32", code)
        assert set(re.findall(r"\bOp(?:F[A-Z]\w+|Dot|\w+Times\w+|GroupNonUniformF\w+)", code)) <= FLOAT_OPCODES
        assert set(re.findall(r"OpExtInst \S+ \S+ (\w+)", code)) <= BUILT_INS - ({"Fma"} if rules == "fused" else set())
        arithmetic = set(re.findall(r"(%\d+) = (?:OpFAdd|OpFSub|OpFmaKHR|OpConvert.ToF|OpExtInst \S+ \S+ Fma) ", code))
        pinned = set(re.findall(r"OpDecorate (%\d+) NoContraction", code))
        assert bool(arithmetic) == (kernel in FLOAT_KERNELS)
        assert not pinned if rules == "metal" else arithmetic <= pinned


@pytest.mark.parametrize("kernel", KERNELS)
def test_metal_gets_plain_code(folder, kernel):
    metal = metal_of(folder / f"{kernel}.metal.spv")
    assert "kernel void" in metal and ("fma(" in metal) == (kernel in FLOAT_KERNELS)
    assert not re.search(r"optnone|spvF(Add|Sub|Mul)|fast::|precise::|\b(exp|sqrt|dot|simd_sum)\(", metal)


def compile_as_cpp(metal, weight_format, folder):
    """A library whose `run` takes the kernel's operands and a number of threadgroups."""
    code = f"#define SPIRV_CROSS_CONSTANT_ID_0 {weight_format}u\n{metal}"
    code = re.sub(r"constant \w+ \w+ \[\[function_constant.*|#include <simd/simd.h>|\[\[\w+(\(\d+\))?\]\]", "", code)
    code = re.sub(r"is_function_constant_defined\(\w+\) \? \w+ :", "", code)
    code = re.sub(
        r"template<typename T, size_t Num>.*?\n};", "#define spvUnsafeArray std::array", code, flags=re.DOTALL
    )
    code = re.sub(r"\.(xy|zw)\b", r".\1()", re.sub(r"(?m)^    threadgroup ", "    static ", code))
    code = re.sub(r"\b(device|thread|threadgroup|kernel)\b", "", code.replace("constant ", "const "))
    code += """extern "C" void run(const Products* products, uint groups) {
      launch(groups, 128, [&](uint3 group, uint3 place) { main0(*products, uint3(groups, 1, 1), group, place); });
    }"""
    (folder / "product.cc").write_text("#include <array>\n" + code)
    options = ["-std=c++20", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-pthread", f"-I{Path(__file__).parent}"]
    subprocess.run([os.environ.get("CXX", "c++"), *options, "product.cc", "-o", "product.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "product.so"))


def defined_product(weights, scales, inputs):
    fma = ctypes.CDLL(ctypes.util.find_library("m")).fmaf
    fma.argtypes, fma.restype = [ctypes.c_float] * 3, ctypes.c_float
    total = 0
    for first, scale in zip(range(0, len(inputs), 32), scales, strict=True):
        chain = 0
        for term in range(first, first + 32):
            chain = fma(inputs[term], weights[term], chain)
        total = fma(chain, scale, total)
    return total


@pytest.mark.parametrize("is_mxfp4", [False, True])
def test_metals_product_has_the_defined_bits(folder, tmp_path, is_mxfp4):
    outputs, columns, step_groups_log2 = 21, 1120, 4
    random = np.random.default_rng(0)
    inputs = random.uniform(-1, 1, columns).astype(np.float32)
    scale_bytes = random.integers(118, 122, (outputs, columns // 32), np.uint8)
    if is_mxfp4:
        stored = random.integers(0, 256, (outputs, columns // 2), np.uint8)
        codes = np.stack([stored & 15, stored >> 4], -1).reshape(outputs, columns)
        weights = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes < 8, 1, -1)
        scales = 2.0 ** (scale_bytes.astype(int) - 127)
    else:
        stored = (random.normal(0, 1, (outputs, columns)).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        weights, scales = (stored.astype(np.uint32) << 16).view(np.float32), np.ones(scale_bytes.shape)
    results = np.zeros(outputs, np.float32)
    addresses = [array.ctypes.data for array in [stored, scale_bytes, stored, inputs, inputs, results]]
    sizes = [columns, outputs, columns, stored[0].nbytes, step_groups_log2]
    library = compile_as_cpp(metal_of(folder / "narrow_product.metal.spv"), 2 if is_mxfp4 else 1, tmp_path)
    library.run(struct.pack("<6Q2IQ5I4x", *addresses, outputs, 1, addresses[0], *sizes), 2)
    expected = [defined_product(*row, inputs) for row in zip(weights, scales, strict=True)]
    assert results.tobytes() == np.array(expected, np.float32).tobytes()
