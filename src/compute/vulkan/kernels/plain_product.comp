// Products of any format, width and alignment. A thread has one output of a few rows.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "weights.glsl"

layout(constant_id = 2) const bool kTransposes = false;  // Outputs are the weights' columns. For F32 and BF16.
layout(local_size_x = 64) in;

const uint kRows = 4;

// Columns come in ascending order.
float weight_at(Job job, Address row, uint column, inout PatchCursor cursor) {
  if (kFormat == kF32) return Floats(row).at[column];
  if (kFormat == kInt8) return float(int(byte_at(row + column) << 24) >> 24);
  if (kFormat == kMxfp4)
    return product(unpackHalf2x16(lower_codes(byte_at(row + column / 2u) >> column % 2u * 4u) << 8).x, 16384.0);
  if (kFormat == kBf16)
    return uintBitsToFloat(byte_at(row + 2u * column) << 16 | byte_at(row + 2u * column + 1u) << 24);
  Address group = row + column / kChainTerms * 48u;
  uint place = packed_place_of(column);
  uint code = byte_at(group + 32u + place % 16u) >> place / 16u * 4u;
  uint high_byte = (code & 7u) + (cursor.bases & 127u) | (code & 8u) << 4;
  if (cursor.next >> 8 == column) {
    high_byte = cursor.next;
    read_patch(job, cursor);
  }
  return uintBitsToFloat(high_byte << 24 | byte_at(group + place) << 16);
}

void main() {
  Job job = own_job();
  uint index = gl_GlobalInvocationID.x;
  uint first_row = gl_WorkGroupID.y * kRows;
  if (first_row >= job.rows || index >= products.outputs) return;
  Address inputs[kRows];
  [[unroll]] for (uint row = 0; row < kRows; ++row) inputs[row] = input_of(job, min(first_row + row, job.rows - 1u));
  PatchCursor cursor = start_patches(job, index);

  vec4 totals = vec4(0.0);
  for (uint first = 0; first < products.columns; first += kChainTerms) {
    vec4 sums = vec4(0.0);
    for (uint term = first; term < min(first + kChainTerms, products.columns); ++term) {
      float weight = weight_at(job, values_of(job, kTransposes ? term : index), kTransposes ? index : term, cursor);
      [[unroll]] for (uint row = 0; row < kRows; ++row)
        sums[row] = fma(Floats(inputs[row]).at[term], weight, sums[row]);
    }
    if (kFormat == kMxfp4) {
      vec2 scale = scale_factors(byte_at(scale_of(job, index, first / kChainTerms)));
      totals = fma(product(sums, scale.xxxx), scale.yyyy, totals);
    } else {
      totals += sums;
    }
  }
  [[unroll]] for (uint row = 0; row < kRows; ++row) {
    if (first_row + row < job.rows) write_result(job, first_row + row, index, totals[row]);
  }
}
