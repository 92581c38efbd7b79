// Products with many rows, whose limit is arithmetic. A workgroup takes one group of columns at a time. Each thread
// decodes it for one output, and then runs its chains for eight outputs by a few rows in registers.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "weights.glsl"
#include "groups.glsl"

layout(constant_id = 2) const uint kThreadRows = 4;  // Even.
layout(local_size_x = 128) in;

const uint kOutputs = 128;
const uint kMostThreadRows = 8;
const uint kRows = 8 * kThreadRows;
const uint kInputStride = kRows + 1;  // Spreads a row's runs over the banks.

// Both by run of four columns.
shared vec4 weights[8 * kOutputs];
shared vec4 inputs[8 * kInputStride];
shared vec2 scales[kOutputs];

void main() {
  Job job = own_job();
  uint first_row = gl_WorkGroupID.y * kRows;
  if (first_row >= job.rows) return;
  uint thread = gl_LocalInvocationID.x;
  uint first_output = gl_WorkGroupID.x * kOutputs;
  uint groups = products.columns / kChainTerms;
  // It has every 8th row and every 16th output from these on. Lanes one or two apart read the same address.
  uint own_row = thread % 2u + thread % 32u / 8u * 2u;
  uint own_output = thread / 32u * 4u + thread / 2u % 4u;

  uint decoded = min(first_output + thread, products.outputs - 1u);
  PatchCursor cursor = start_patches(job, decoded);
  StoredGroup stored = load_group(job, decoded, 0u);
  Address sources[kMostThreadRows / 2];
  vec4 fetched[kMostThreadRows / 2];
  [[unroll]] for (uint turn = 0; turn < kThreadRows / 2; ++turn) {
    sources[turn] = input_of(job, min(first_row + turn * 16u + thread / 8u, job.rows - 1u)) + thread % 8u * 16u;
    fetched[turn] = FloatQuads(sources[turn]).at[0];
  }

  float totals[8 * kMostThreadRows];
  [[unroll]] for (uint result = 0; result < 8 * kThreadRows; ++result) totals[result] = 0.0;
  [[dont_unroll]] for (uint group = 0; group < groups; ++group) {
    patch_group(job, group, cursor, stored);
    barrier();
    [[unroll]] for (uint run = 0; run < 8; ++run) weights[run * kOutputs + thread] = decode_run(stored, run);
    if (kFormat == kMxfp4) scales[thread] = scale_factors(stored);
    [[unroll]] for (uint turn = 0; turn < kThreadRows / 2; ++turn)
      inputs[thread % 8u * kInputStride + turn * 16u + thread / 8u] = scaled_input(fetched[turn]);
    barrier();
    uint next = min(group + 1u, groups - 1u);
    stored = load_group(job, decoded, next);
    [[unroll]] for (uint turn = 0; turn < kThreadRows / 2; ++turn)
      fetched[turn] = FloatQuads(sources[turn]).at[8u * next];

    float sums[8 * kMostThreadRows];
    [[unroll]] for (uint result = 0; result < 8 * kThreadRows; ++result) sums[result] = 0.0;
    [[dont_unroll]] for (uint run = 0; run < 8; ++run) {
      vec4 own_weights[8];
      [[unroll]] for (uint own = 0; own < 8; ++own) own_weights[own] = weights[run * kOutputs + own * 16u + own_output];
      [[unroll]] for (uint row = 0; row < kThreadRows; ++row) {
        vec4 terms = inputs[run * kInputStride + row * 8u + own_row];
        [[unroll]] for (uint column = 0; column < 4; ++column) {
          [[unroll]] for (uint own = 0; own < 8; ++own)
            sums[8 * row + own] = fma(terms[column], own_weights[own][column], sums[8 * row + own]);
        }
      }
    }
    [[unroll]] for (uint own = 0; own < 8; ++own) {
      vec2 scale = kFormat == kMxfp4 ? scales[own * 16u + own_output] : vec2(1.0);
      [[unroll]] for (uint result = own; result < 8 * kThreadRows; result += 8) {
        totals[result] = kFormat == kMxfp4 ? fma(product(sums[result], scale.x), scale.y, totals[result])
                                           : totals[result] + sums[result];
      }
    }
  }
  [[unroll]] for (uint result = 0; result < 8 * kThreadRows; ++result) {
    uint row = first_row + result / 8u * 8u + own_row;
    uint index = first_output + result % 8u * 16u + own_output;
    if (row < job.rows && index < products.outputs) write_result(job, row, index, totals[result]);
  }
}
