// Kimi Delta Attention as the plain recurrence. Workgroup (x, y, z) holds 32 columns of a head's state in registers,
// for a sequence. Four threads share a column, and each has the keys of one chain. Zeros pad a narrower head.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#extension GL_KHR_shader_subgroup_shuffle : require

// This second step follows once no workgroup needs the inputs that the state kept from earlier passes.
layout(constant_id = 0) const bool kKeepsInputs = false;
layout(local_size_x = 128) in;

struct Sequence {
  Address state;
  uint first_row;
  uint row_count;
  uint committed_rows;
};
layout(buffer_reference, buffer_reference_align = 8, std430) readonly buffer Sequences { Sequence at[]; };

layout(push_constant) uniform Kda {
  Rows inputs;
  Rows results;
  Address sequences;
  Address conv;
  Address decay_bias;
  Address decay_rate;
  uint heads;
  uint width;
  uint kept_rows;
  float gate_lower_bound;
} kda;

// Each 32 threads prepare one of a batch's rows.
const uint kBatchRows = 4;
// Of a value for each key, in runs of four. Gaps put the threads of a column on different banks.
const uint kKeyRuns = 36;

shared vec4 partial[kBatchRows * 2 * 32];
shared vec4 queries[kBatchRows * kKeyRuns];
shared vec4 keys[kBatchRows * kKeyRuns];
shared vec4 decays[kBatchRows * kKeyRuns];
shared vec4 values[kBatchRows * 32];
shared float update_rates[kBatchRows];

#include "quads.glsl"

Address matrix_of(Sequence sequence) {
  return past_floats(sequence.state, gl_WorkGroupID.y, kda.width * (kda.width + 3u * kda.kept_rows));
}

uint column_of(uint part) { return (part * kda.heads + gl_WorkGroupID.y) * kda.width; }

// The inputs that were kept from earlier passes, then this pass's.
Address window(Sequence sequence, uint part, uint row) {
  if (row < kda.kept_rows) return past_floats(matrix_of(sequence), kda.width + part * kda.kept_rows + row, kda.width);
  return past_floats(row_of(kda.inputs, sequence.first_row + row - kda.kept_rows), column_of(part), 1u);
}

vec4 own_channels(Address start) {
  vec4 loaded;
  [[unroll]] for (uint own = 0; own < 4; ++own) {
    uint channel = gl_LocalInvocationID.x % 32u * 4u + own;
    float value = Floats(start).at[min(channel, kda.width - 1u)];
    loaded[own] = channel < kda.width ? value : 0.0;
  }
  return loaded;
}

vec4 sigmoids(vec4 x) { return vec4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)); }

void prepare_batch(Sequence sequence, uint first_row) {
  uint place = gl_LocalInvocationID.x / 32u;
  uint run = gl_LocalInvocationID.x % 32u;
  uint row = min(first_row + place, sequence.row_count - 1u);
  Address inputs = row_of(kda.inputs, sequence.first_row + row);
  vec4 logits = own_channels(past_floats(inputs, column_of(3u), 1u)) +
                own_channels(past_floats(kda.decay_bias, column_of(0u), 1u));
  vec4 mixed[3] = vec4[3](vec4(0.0), vec4(0.0), vec4(0.0));
  for (uint tap = 0; tap <= kda.kept_rows; ++tap) {
    [[unroll]] for (uint part = 0; part < 3; ++part) {
      vec4 weights = own_channels(past_floats(kda.conv, column_of(3u * tap + part), 1u));
      mixed[part] = fma(weights, own_channels(window(sequence, part, row + tap)), mixed[part]);
    }
  }
  [[unroll]] for (uint part = 0; part < 3; ++part) mixed[part] = product(mixed[part], sigmoids(mixed[part]));
  partial[place * 64u + run] = product(mixed[0], mixed[0]);
  partial[place * 64u + 32u + run] = product(mixed[1], mixed[1]);
  barrier();

  const float kEpsilon = 1e-6;
  uint at = place * kKeyRuns + run + run / 8u;
  float query_factor = reciprocal_root(product(sum_of_128(place * 64u) + kEpsilon, float(kda.width)));
  queries[at] = product(mixed[0], vec4(query_factor));
  keys[at] = product(mixed[1], vec4(reciprocal_root(sum_of_128(place * 64u + 32u) + kEpsilon)));
  values[gl_LocalInvocationID.x] = mixed[2];
  vec4 gates = sigmoids(product(vec4(Floats(kda.decay_rate).at[gl_WorkGroupID.y]), logits));
  gates = product(vec4(kda.gate_lower_bound), gates);
  decays[at] = vec4(exponential(gates.x), exponential(gates.y), exponential(gates.z), exponential(gates.w));
  if (run == 0u) update_rates[place] = sigmoid(Floats(inputs).at[4u * kda.heads * kda.width + gl_WorkGroupID.y]);
  barrier();
}

float column_sum(float chain) {
  float total = 0.0;
  [[unroll]] for (uint part = 0; part < 4; ++part)
    total += subgroupShuffle(chain, gl_SubgroupInvocationID & ~3u | part);
  return total;
}

void run_head(Sequence sequence) {
  const float kLeastState = 7.88860905e-31;
  uint column = gl_GlobalInvocationID.x / 4u;
  uint part = gl_LocalInvocationID.x % 4u;
  WrittenFloats matrix = WrittenFloats(matrix_of(sequence));
  vec4 cells[8];
  [[unroll]] for (uint own = 0; own < 32; ++own) {
    uint key = part * 32u + own;
    float cell = matrix.at[key < kda.width && column < kda.width ? key * kda.width + column : 0u];
    cells[own / 4][own % 4] = key < kda.width ? cell : 0.0;
  }

  for (uint row = 0; row < sequence.row_count; ++row) {
    uint place = row % kBatchRows;
    if (place == 0u) prepare_batch(sequence, row);
    uint first = place * kKeyRuns + part * 9u;
    float recalled = 0.0;
    [[unroll]] for (uint run = 0; run < 8; ++run) {
      vec4 decayed = product(cells[run], decays[first + run]);
      cells[run] = mix(decayed, vec4(0.0), lessThan(abs(decayed), vec4(kLeastState)));
      recalled = chain_on(recalled, keys[first + run], cells[run]);
    }
    float update = product(update_rates[place], values[place * 32u + column / 4u][column % 4u] - column_sum(recalled));
    float result = 0.0;
    [[unroll]] for (uint run = 0; run < 8; ++run) {
      cells[run] = fma(keys[first + run], vec4(update), cells[run]);
      result = chain_on(result, queries[first + run], cells[run]);
    }
    result = column_sum(result);
    if (part == 0u && column < kda.width)
      WrittenFloats(row_of(kda.results, sequence.first_row + row)).at[column_of(0u) + column] = result;
    if (row + 1u == sequence.committed_rows && column < kda.width) {
      [[unroll]] for (uint own = 0; own < 32; ++own) {
        uint key = part * 32u + own;
        if (key < kda.width) matrix.at[key * kda.width + column] = cells[own / 4][own % 4];
      }
    }
  }
}

// Here x is q, k or v.
void keep_inputs(Sequence sequence) {
  uint channel = gl_LocalInvocationID.x;
  for (uint row = 0; channel < kda.width && row < kda.kept_rows; ++row) {
    WrittenWords(window(sequence, gl_WorkGroupID.x, row)).at[channel] =
        WrittenWords(window(sequence, gl_WorkGroupID.x, row + sequence.committed_rows)).at[channel];
  }
}

void main() {
  Sequence sequence = Sequences(kda.sequences).at[gl_WorkGroupID.z];
  if (kKeepsInputs) {
    keep_inputs(sequence);
  } else {
    run_head(sequence);
  }
}
