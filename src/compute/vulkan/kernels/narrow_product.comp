// Products with few rows, whose limit is memory. In each step, a thread runs the chains of one group for a few outputs,
// while the next step's weights are on their way. The chains' sums meet in shared memory, where one thread for each
// result adds them first to last.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "weights.glsl"
#include "groups.glsl"

layout(constant_id = 2) const uint kRows = 1;
layout(local_size_x = 128) in;

const uint kThreads = 128;
const uint kMostThreadOutputs = 4;
const uint kThreadOutputs = kFormat == kMxfp4 ? 4u : 2u;
// A step has at least eight groups, and its inputs are at most this many runs of four for each thread. One row
// gets by with two, and is faster for the registers that this saves.
const uint kMostThreadRuns = 4;
const uint kThreadRuns = kRows == 1u ? 2u : 4u;
const uint kThreadResults = (kRows * kThreadOutputs + 7) / 8;

// Gaps spread both over the banks. Read straight from memory, the inputs of all groups would fall on the same ones.
shared vec4 inputs[kThreadRuns * kThreads / 8 * 9];          // [row][group][run]
shared float chains[kRows * kThreadOutputs * kThreads / 8 * 9];  // [row][output][group]

void main() {
  Job job = own_job();
  uint first_row = gl_WorkGroupID.y * kRows;
  if (first_row >= job.rows) return;
  uint rows = kRows == 1u ? 1u : min(kRows, job.rows - first_row);
  uint thread = gl_LocalInvocationID.x;
  uint step_groups = 1u << products.step_groups_log2;
  uint place = thread & step_groups - 1u;
  uint first_own = (thread >> products.step_groups_log2) * kThreadOutputs;
  uint block_outputs = (kThreads >> products.step_groups_log2) * kThreadOutputs;
  uint first_output = gl_WorkGroupID.x * block_outputs;
  uint groups = products.columns / kChainTerms;

  uint indices[kMostThreadOutputs];
  StoredGroup coming[kMostThreadOutputs];
  [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own) {
    indices[own] = min(first_output + first_own + own, products.outputs - 1u);
    coming[own] = load_group(job, indices[own], min(place, groups - 1u));
  }
  // A line is one group of one row.
  FloatQuads sources[kMostThreadRuns];
  uint source_runs[kMostThreadRuns];
  vec4 fetched[kMostThreadRuns];
  [[unroll]] for (uint turn = 0; turn < kThreadRuns; ++turn) {
    uint line = (turn * kThreads + thread) / 8u;
    sources[turn] = FloatQuads(input_of(job, first_row + min(line >> products.step_groups_log2, rows - 1u)));
    source_runs[turn] = (line & step_groups - 1u) * 8u + thread % 8u;
    fetched[turn] = vec4(0.0);
    if (line < rows * step_groups) fetched[turn] = sources[turn].at[min(source_runs[turn], 8u * groups - 1u)];
  }
  PatchCursor cursors[kMostThreadOutputs];
  [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own) cursors[own] = start_patches(job, indices[own]);
  float totals[kMostThreadOutputs];
  [[unroll]] for (uint turn = 0; turn < kThreadResults; ++turn) totals[turn] = 0.0;

  [[dont_unroll]] for (uint first = 0; first < groups; first += step_groups) {
    uint next = first + step_groups;
    [[unroll]] for (uint turn = 0; turn < kThreadRuns; ++turn) {
      uint line = (turn * kThreads + thread) / 8u;
      if (line < rows * step_groups) {
        inputs[line * 9u + thread % 8u] = scaled_input(fetched[turn]);
        fetched[turn] = sources[turn].at[min(8u * next + source_runs[turn], 8u * groups - 1u)];
      }
    }
    StoredGroup stored[kMostThreadOutputs];
    [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own) stored[own] = coming[own];
    if (next + place < groups) {
      [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own)
        coming[own] = load_group(job, indices[own], next + place);
    }
    [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own)
      patch_group(job, first + place, cursors[own], stored[own]);
    barrier();

    [[dont_unroll]] for (uint row = 0; row < rows; ++row) {
      float sums[kMostThreadOutputs];
      [[unroll]] for (uint run = 0; run < 8; ++run) {
        vec4 terms = inputs[(row * step_groups + place) * 9u + run];
        [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own)
          sums[own] = chain_on(run == 0u ? 0.0 : sums[own], terms, decode_run(stored[own], run));
      }
      [[unroll]] for (uint own = 0; own < kThreadOutputs; ++own) {
        vec2 scale = scale_factors(stored[own]);
        float sum = kFormat == kMxfp4 ? product(product(sums[own], scale.x), scale.y) : sums[own];
        // Adding a negative zero changes no sum.
        chains[(row * block_outputs + first_own + own) * (step_groups + 1u) + place] =
            first + place < groups ? sum : -0.0;
      }
    }
    barrier();
    [[unroll]] for (uint turn = 0; turn < kThreadResults; ++turn) {
      uint result = turn * kThreads + thread;
      for (uint at = 0; result < rows * block_outputs && at < step_groups; at += 8u) {
        [[unroll]] for (uint term = 0; term < 8; ++term)
          totals[turn] += chains[result * (step_groups + 1u) + at + term];
      }
    }
  }
  [[unroll]] for (uint turn = 0; turn < kThreadResults; ++turn) {
    uint result = turn * kThreads + thread;
    uint index = first_output + result % block_outputs;
    if (result < rows * block_outputs && index < products.outputs)
      write_result(job, first_row + result / block_outputs, index, totals[turn]);
  }
}
