// Reads memory, or multiplies and adds, as fast as the GPU can.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

layout(constant_id = 0) const bool kReads = true;
layout(local_size_x = 256) in;

layout(push_constant) uniform Ceilings {
  Address memory;  // Zeros. A workgroup reads 32 KiB of them.
  uint turns;      // Of 64 multiply-adds for each thread.
} ceilings;

void main() {
  uvec4 seen = uvec4(0u);
  if (kReads) {
    WordQuads quads = WordQuads(past_floats(ceilings.memory, gl_WorkGroupID.x, 8192u));
    [[unroll]] for (uint turn = 0; turn < 8; ++turn) seen |= quads.at[turn * 256u + gl_LocalInvocationID.x];
  } else {
    vec4 zero = vec4(Floats(ceilings.memory).at[gl_LocalInvocationID.x]);
    vec4 first = zero + vec4(1.0, 2.0, 3.0, 4.0);
    vec4 second = zero + vec4(5.0, 6.0, 7.0, 8.0);
    for (uint turn = 0; turn < ceilings.turns; ++turn) {
      [[unroll]] for (uint further = 0; further < 8; ++further) {
        first = fma(first, zero, zero);
        second = fma(second, zero, zero);
      }
    }
    seen = floatBitsToUint(first + second);
  }
  // It never happens, but no compiler can know that.
  if ((seen.x | seen.y | seen.z | seen.w) != 0u) WrittenWords(ceilings.memory).at[0] = 0u;
}
