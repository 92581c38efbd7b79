// The operations that treat each cell of some rows alike.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint kCopy = 0, kAdd = 1, kActivateGlu = 2, kApplySigmoidGate = 3, kRotate = 4, kSumRows = 5,
           kActivateGelu = 6;

layout(constant_id = 0) const uint kOperation = kCopy;
layout(local_size_x = 256) in;

layout(push_constant) uniform Cells {
  Rows source;
  Rows target;
  Address terms;  // Pairs of a row and its weight.
  vec2 gate_cap;
  vec2 up_cap;
  uint rows;
  uint count;  // A head's width, or the terms of a row.
  float series[7];
} cells;

void turn_pair(uint row, uint column) {
  uint columns_left = cells.count - column % cells.count;
  if (columns_left > cells.source.width || columns_left % 2u != 0u) return;
  Floats turn = Floats(past_floats(row_of(cells.source, row), cells.source.width - columns_left, 1u));
  WrittenFloats pair = WrittenFloats(past_floats(row_of(cells.target, row), column, 1u));
  float first = pair.at[0];
  float second = pair.at[1];
  pair.at[0] = fma(first, turn.at[0], -product(second, turn.at[1]));
  pair.at[1] = fma(first, turn.at[1], product(second, turn.at[0]));
}

// In runs, so that the reads of a run overlap.
float sum_rows(uint row, uint column) {
  Words terms = Words(past_floats(cells.terms, row, 2u * cells.count));
  float sum = 0.0;
  for (uint first = 0; first < cells.count; first += 8u) {
    [[unroll]] for (uint further = 0; further < 8; ++further) {
      uint term = min(first + further, cells.count - 1u);
      float value = Floats(row_of(cells.source, terms.at[2u * term])).at[column];
      float more = fma(uintBitsToFloat(terms.at[2u * term + 1u]), value, sum);
      sum = first + further < cells.count ? more : sum;
    }
  }
  return sum;
}

float gelu(float x) {
  float square = product(x, x);
  float limited = square < 36.0 ? square : 36.0;
  float slope = cells.series[0];
  [[unroll]] for (uint term = 1; term < 7; ++term) slope = fma(slope, limited, cells.series[term]);
  return product(x, sigmoid(product(x, slope)));
}

void change(uint row, uint column) {
  WrittenFloats target = WrittenFloats(row_of(cells.target, row));
  Floats source = Floats(row_of(cells.source, row));
  if (kOperation == kCopy) {
    WrittenWords(row_of(cells.target, row)).at[column] = Words(row_of(cells.source, row)).at[column];
  } else if (kOperation == kAdd) {
    target.at[column] += source.at[column];
  } else if (kOperation == kActivateGlu) {
    float gate = target.at[column];
    target.at[column] = product(product(apply_soft_cap(gate, cells.gate_cap), sigmoid(gate)),
                                apply_soft_cap(source.at[column], cells.up_cap));
  } else if (kOperation == kApplySigmoidGate) {
    target.at[column] = product(target.at[column], sigmoid(source.at[column]));
  } else if (kOperation == kActivateGelu) {
    target.at[column] = gelu(target.at[column]);
  } else if (kOperation == kRotate) {
    turn_pair(row, column);
  } else {
    target.at[column] = sum_rows(row, column);
  }
}

void main() {
  uvec2 grid = gl_NumWorkGroups.xy * gl_WorkGroupSize.xy;
  for (uint row = gl_GlobalInvocationID.y; row < cells.rows; row += grid.y) {
    for (uint column = gl_GlobalInvocationID.x; column < cells.target.width; column += grid.x) change(row, column);
  }
}
