// What the product kernels share: their operands, and decoding weights to float32 without rounding.

// As WeightFormat.
const uint kF32 = 0, kBf16 = 1, kMxfp4 = 2, kPackedBf16 = 3, kInt8 = 4;

layout(constant_id = 0) const uint kFormat = kBf16;
layout(constant_id = 1) const bool kLoadsQuads = true;  // Rows of weights are aligned to 16 bytes, not just 4.

struct Job {
  Address values;
  Address scales;
  Address patches;
  Address inputs;
  Address input_rows;  // A list, or `inputs` again if the rows follow each other.
  Address results;
  uint result_stride;
  uint rows;
};
layout(buffer_reference, buffer_reference_align = 8, std430) readonly buffer Jobs { Job at[]; };

// A workgroup (x, y, z) has some outputs, some rows and a job. No address is 0, even of a list that is not used, since
// lavapipe also reads on the branch that is not taken.
layout(push_constant) uniform Products {
  Job only_job;
  Address jobs;
  uint input_stride;
  uint outputs;
  uint columns;
  uint row_bytes;
  uint step_groups_log2;  // For narrow_product.comp.
} products;

Job own_job() {
  if (gl_NumWorkGroups.z == 1u) return products.only_job;
  return Jobs(products.jobs).at[gl_WorkGroupID.z];
}

Address input_of(Job job, uint row) {
  if (job.input_rows != job.inputs) row = Words(job.input_rows).at[row];
  return past_floats(job.inputs, row, products.input_stride);
}

Address values_of(Job job, uint index) { return job.values + Address(index) * products.row_bytes; }

void write_result(Job job, uint row, uint index, float total) {
  if (kFormat == kInt8) total = product(total, Floats(job.scales).at[index]);
  WrittenFloats(past_floats(job.results, row, job.result_stride)).at[index] = total;
}

Address scale_of(Job job, uint index, uint group) {
  return job.scales + (index * (products.columns / kChainTerms) + group);
}

// An MXFP4 block's scale as two factors, since the least one is subnormal. Both are powers of two, so nothing rounds.
vec2 scale_factors(uint scale_byte) {
  return vec2(scale_byte == 0u ? 0.5 : 1.0,
              scale_byte == 255u ? not_a_number() : uintBitsToFloat(max(scale_byte, 1u) << 23));
}

// MXFP4's codes are decoded as halves, where each stands for its value times 2^-14. The inputs make up for that.
vec4 scaled_input(vec4 terms) { return kFormat == kMxfp4 ? product(terms, vec4(16384.0)) : terms; }

// The high bytes of the halves for a word's lower nibbles, and for its upper ones.
uint lower_codes(uint word) { return word << 1 & 0x0e0e0e0eu | word << 4 & 0x80808080u; }
uint upper_codes(uint word) { return word >> 3 & 0x0e0e0e0eu | word & 0x80808080u; }

// Walks one packed row's patches. See compute/packed_bf16.h.
struct PatchCursor {
  uint bases;  // The row's base in every byte.
  uint next;
  uint unread;
  uint end;
};

void read_patch(Job job, inout PatchCursor cursor) {
  cursor.next = 0xffffffffu;
  if (cursor.unread < cursor.end) cursor.next = Words(job.patches).at[cursor.unread++];
}

PatchCursor start_patches(Job job, uint index) {
  PatchCursor cursor = PatchCursor(0u, 0u, 0u, 0u);
  if (kFormat != kPackedBf16) return cursor;
  uint entry = Words(job.scales).at[index];
  cursor = PatchCursor((entry & 127u) * 0x01010101u, 0u, entry >> 7, Words(job.scales).at[index + 1u] >> 7);
  read_patch(job, cursor);
  return cursor;
}

uint packed_place_of(uint column) { return column & 7u | (column & 8u) << 1 | (column & 16u) >> 1; }
