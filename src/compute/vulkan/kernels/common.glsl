// What every kernel has: memory by address, and the functions of compute/arithmetic.h, step for step.
//
// No kernel may write `*` or `/` on floats. Metal would fuse such a product with a sum that follows it.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require

#define Address uint64_t

layout(buffer_reference, buffer_reference_align = 4, std430) readonly buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 16, std430) readonly buffer FloatQuads { vec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4, std430) readonly buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 16, std430) readonly buffer WordQuads { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 8, std430) readonly buffer Addresses { Address at[]; };
layout(buffer_reference, buffer_reference_align = 4, std430) buffer WrittenFloats { float at[]; };
layout(buffer_reference, buffer_reference_align = 4, std430) buffer WrittenWords { uint at[]; };

struct Rows {
  Address start;
  uint stride;  // In floats.
  uint width;
};

Address past_floats(Address start, uint count, uint floats_each) { return start + Address(count) * floats_each * 4u; }
Address row_of(Rows rows, uint row) { return past_floats(rows.start, row, rows.stride); }

uint byte_at(Address address) {
  uint lead = uint(address) % 4u;
  return Words(address - lead).at[0] >> 8u * lead & 255u;
}

uint divide_up(uint value, uint divisor) { return (value + divisor - 1u) / divisor; }

const uint kChainTerms = 32;
const uint kPagePositions = 128;
const float kExpLimit = 74.5;

float minus_infinity() { return uintBitsToFloat(0xff800000u); }
float not_a_number() { return uintBitsToFloat(0x7fc00000u); }

float product(float left, float right) { return fma(left, right, -0.0); }
vec4 product(vec4 left, vec4 right) { return fma(left, right, vec4(-0.0)); }

// `so_far` is never NaN.
float larger(float so_far, float value) { return value > so_far ? value : so_far; }

float reciprocal(float x) {
  float guess = uintBitsToFloat(0x7ef311c7u - floatBitsToUint(x));
  [[unroll]] for (uint turn = 0; turn < 3; ++turn) guess = fma(guess, fma(-x, guess, 1.0), guess);
  return guess;
}

float reciprocal_root(float x) {
  float guess = uintBitsToFloat(0x5f375a86u - (floatBitsToUint(x) >> 1));
  [[unroll]] for (uint turn = 0; turn < 3; ++turn)
    guess = fma(product(0.5, guess), fma(-product(x, guess), guess, 1.0), guess);
  return guess;
}

float exponential(float x) {
  const float kRounder = 12582912.0;
  float limited = x > kExpLimit ? kExpLimit : x;
  float rounded = fma(limited, 1.44269502, kRounder);
  float twos = rounded - kRounder;
  float rest = fma(twos, 1.90465421e-9, fma(twos, -0.693147182, limited));
  float series = fma(0.00138145674, rest, 0.008368738);
  series = fma(fma(fma(series, rest, 0.041668389), rest, 0.166665211), rest, 0.49999994);
  series = fma(fma(series, rest, 1.0), rest, 1.0);
  float result = product(uintBitsToFloat((floatBitsToUint(rounded) << 23) + 0x3f800000u), series);
  return x < -kExpLimit ? 0.0 : result;
}

float sigmoid(float x) {
  float result = reciprocal(1.0 + exponential(-x));
  return x < -kExpLimit ? 0.0 : result;
}

// `cap` is the limit and its reciprocal.
float apply_soft_cap(float x, vec2 cap) {
  float size = abs(product(x, cap.y));
  float far = product(cap.x, fma(-2.0, reciprocal(1.0 + exponential(size + size)), 1.0));
  float square = product(size, size);
  float series = fma(fma(-0.00570493378, square, 0.0206390414), square, -0.0537397005);
  series = fma(fma(series, square, 0.133314416), square, -0.333332807);
  float near = fma(product(x, square), series, x);
  uint signed_far = floatBitsToUint(far) & 0x7fffffffu | floatBitsToUint(x) & 0x80000000u;
  return size < 0.625 ? near : uintBitsToFloat(signed_far);
}

float norm_factor(float sum_of_squares, uint width, float epsilon) {
  return reciprocal_root(fma(sum_of_squares, reciprocal(float(width)), epsilon));
}

// The maximum of two stretches of a context, and the shares of the earlier and of the later one.
vec3 softmax_join(float earlier_maximum, float later_maximum) {
  float maximum = larger(earlier_maximum, later_maximum);
  return vec3(maximum, exponential(earlier_maximum - maximum), exponential(later_maximum - maximum));
}

float joined(vec3 join, float earlier, float later) { return fma(later, join.z, product(earlier, join.y)); }

// Continues a chain by four terms.
float chain_on(float chain, vec4 left, vec4 right) {
  return fma(left.w, right.w, fma(left.z, right.z, fma(left.y, right.y, fma(left.x, right.x, chain))));
}
