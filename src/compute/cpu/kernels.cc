// Highway compiles this file once for each instruction set, and the -inl.h files with it.
#include "compute/cpu/kernels.h"

// The kernels keep arrays of vectors, whose size must be known, and more variants of one width would gain nothing.
// SSE4 has no fused multiply-add, so a processor that stops there gets the portable loops.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "compute/cpu/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "compute/cpu/ceiling-inl.h"
#include "compute/cpu/elementwise-inl.h"
#include "compute/cpu/kda-inl.h"
#include "compute/cpu/plain_attention-inl.h"
#include "compute/cpu/product-inl.h"
#include "compute/cpu/transposed_product-inl.h"

namespace millrace::HWY_NAMESPACE {

Kernels kernels() {
  return {.instruction_set = HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
          .direct_outputs = kLanes,
          .strip_outputs = kStripOutputs,
          .pack = pack,
          .multiply = multiply,
          .multiply_transposed = multiply_transposed,
          .maximum = maximum,
          .dot = dot,
          .add_scaled = add_scaled,
          .scale = scale,
          .rms_norm = rms_norm,
          .exponentiate = exponentiate,
          .activate_glu = activate_glu,
          .activate_gelu = activate_gelu,
          .rectify = rectify,
          .apply_sigmoid_gate = apply_sigmoid_gate,
          .attend_to_page = attend_to_page,
          .run_kda_head = run_kda_head,
          .saturate_arithmetic = saturate_arithmetic,
          .saturate_memory = saturate_memory};
}

}  // namespace millrace::HWY_NAMESPACE

#if HWY_ONCE

namespace millrace {
namespace {

std::vector<Kernels> find_supported_kernels() {
  struct Variant {
    int64_t target;
    Kernels (*kernels)();
  };
  std::vector<Kernels> supported;
  for (const Variant variant :
       {Variant{HWY_AVX3, HWY_CHOOSE_AVX3(kernels)}, Variant{HWY_AVX2, HWY_CHOOSE_AVX2(kernels)},
        Variant{HWY_NEON, HWY_CHOOSE_NEON(kernels)}}) {
    if (variant.kernels != nullptr && variant.target != HWY_STATIC_TARGET &&
        (hwy::SupportedTargets() & variant.target) != 0) {
      supported.push_back(variant.kernels());
    }
  }
  supported.push_back(HWY_STATIC_DISPATCH(kernels)());
  return supported;
}

}  // namespace

std::span<const Kernels> supported_kernels() {
  static const std::vector<Kernels> supported = find_supported_kernels();
  return supported;
}

}  // namespace millrace

#endif
