// The RMS norm, and the two steps of mixing residuals. Workgroup (x, y) has a row, and a source or some columns.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint kNormalize = 0, kScoreSource = 1, kMixSources = 2;

layout(constant_id = 0) const uint kOperation = kNormalize;
layout(local_size_x = 256) in;

layout(buffer_reference, buffer_reference_align = 8, std430) readonly buffer RowsList { Rows at[]; };

layout(push_constant) uniform Norms {
  Rows source;  // For a norm. Otherwise the scores, with a column for each of 'sources'.
  Rows target;
  Address sources;
  Address weights;  // A mix's query.
  float epsilon;
} norms;

const uint kSumLanes = 256;
const uint kRunTerms = 8;  // Their reads overlap.

shared vec2 lanes[kSumLanes];

vec2 fold_sixteen(uint first, uint stride) {
  vec2 sums[16];
  [[unroll]] for (uint term = 0; term < 16; ++term) sums[term] = lanes[first + term * stride];
  [[unroll]] for (uint term = 0; term < 8; ++term) sums[term] += sums[term + 8];
  [[unroll]] for (uint term = 0; term < 4; ++term) sums[term] += sums[term + 4];
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// The row's sums with itself and with the weights.
vec2 row_sums(Floats values) {
  uint lane = gl_LocalInvocationID.x;
  uint width = norms.target.width;
  vec2 sums = vec2(0.0);
  for (uint first = lane; first < width; first += kRunTerms * kSumLanes) {
    [[unroll]] for (uint term = 0; term < kRunTerms; ++term) {
      uint column = min(first + term * kSumLanes, width - 1u);
      float value = values.at[column];
      vec2 more =
          fma(vec2(value), vec2(value, kOperation == kNormalize ? 0.0 : Floats(norms.weights).at[column]), sums);
      sums = first + term * kSumLanes < width ? more : sums;
    }
  }
  lanes[lane] = sums;
  barrier();
  if (lane < 16u) lanes[lane] = fold_sixteen(lane, 16u);
  barrier();
  return fold_sixteen(0u, 1u);
}

void normalize_row(uint row) {
  uint width = norms.target.width;
  Floats values = Floats(row_of(norms.source, row));
  float factor = norm_factor(row_sums(values).x, width, norms.epsilon);
  for (uint first = gl_LocalInvocationID.x; first < width; first += kRunTerms * kSumLanes) {
    float results[kRunTerms];
    [[unroll]] for (uint term = 0; term < kRunTerms; ++term) {
      uint column = first + term * kSumLanes < width ? first + term * kSumLanes : first;
      results[term] = product(Floats(norms.weights).at[column], product(values.at[column], factor));
    }
    [[unroll]] for (uint term = 0; term < kRunTerms; ++term) {
      uint column = first + term * kSumLanes;
      if (column < width) WrittenFloats(row_of(norms.target, row)).at[column] = results[term];
    }
  }
}

void score_source(uint row, uint source) {
  vec2 sums = row_sums(Floats(row_of(RowsList(norms.sources).at[source], row)));
  if (gl_LocalInvocationID.x > 0u) return;
  WrittenFloats(row_of(norms.source, row)).at[source] =
      product(sums.y, norm_factor(sums.x, norms.target.width, norms.epsilon));
}

// Each thread has four columns.
void mix_sources(uint row, uint first_column) {
  Floats scores = Floats(row_of(norms.source, row));
  uint count = norms.source.width;
  float maximum = minus_infinity();
  for (uint source = 0; source < count; ++source) maximum = larger(maximum, scores.at[source]);
  float total = 0.0;
  for (uint source = 0; source < count; ++source) total += exponential(scores.at[source] - maximum);
  float inverse_total = reciprocal(total);

  uvec4 columns = first_column + uvec4(0, 1, 2, 3) * kSumLanes;
  vec4 sums = vec4(0.0);
  for (uint source = 0; source < count; ++source) {
    float share = product(exponential(scores.at[source] - maximum), inverse_total);
    Floats values = Floats(row_of(RowsList(norms.sources).at[source], row));
    [[unroll]] for (uint own = 0; own < 4; ++own)
      sums[own] = fma(share, values.at[min(columns[own], norms.target.width - 1u)], sums[own]);
  }
  [[unroll]] for (uint own = 0; own < 4; ++own) {
    if (columns[own] < norms.target.width) WrittenFloats(row_of(norms.target, row)).at[columns[own]] = sums[own];
  }
}

void main() {
  if (kOperation == kNormalize) {
    normalize_row(gl_WorkGroupID.x);
  } else if (kOperation == kScoreSource) {
    score_source(gl_WorkGroupID.x, gl_WorkGroupID.y);
  } else {
    mix_sources(gl_WorkGroupID.x, gl_WorkGroupID.y * 4u * kSumLanes + gl_LocalInvocationID.x);
  }
}
