// A workgroup's work on one page of keys and values. Scores and sums are both tiles of some heads by 128 columns, built
// one chain at a time. A head is any one query.
#extension GL_KHR_shader_subgroup_shuffle : require

layout(constant_id = 0) const uint kThreadHeads = 4;
layout(local_size_x = 128) in;

const uint kMostThreadHeads = 8;
const uint kHeads = 4 * kThreadHeads;
// Both are odd, which spreads runs over the banks.
const uint kColumnStride = 129;
const uint kHeadStride = 33;

// [head][run of four terms]
shared vec4 left[kHeads * 8];
// The other side of a chain, as [run of four terms][column]. During a softmax, [head][run of four positions].
shared vec4 partial[32 * kHeadStride];
shared float page_maxima[32];
shared vec2 shares[32];

#include "quads.glsl"

// A thread has some heads, and every 32nd column.
uint lane() { return gl_LocalInvocationID.x % 32u; }
uint own_head(uint own) { return gl_LocalInvocationID.x / 32u * kThreadHeads + own; }

vec4 tile[kMostThreadHeads];

void clear_tile() {
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) tile[own] = vec4(0.0);
}

void add_chains() {
  barrier();
  vec4 sums[kMostThreadHeads];
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) sums[own] = vec4(0.0);
  [[dont_unroll]] for (uint run = 0; run < 8; ++run) {
    vec4 columns[4];
    [[unroll]] for (uint column = 0; column < 4; ++column)
      columns[column] = partial[run * kColumnStride + column * 32u + lane()];
    [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
      vec4 terms = left[own_head(own) * 8u + run];
      [[unroll]] for (uint column = 0; column < 4; ++column)
        sums[own][column] = chain_on(sums[own][column], terms, columns[column]);
    }
  }
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) tile[own] += sums[own];
  barrier();
}

// Zeros stand for those from 'count' on.
vec4 load_run(Address start, uint first, uint count, uint stride) {
  vec4 run;
  [[unroll]] for (uint term = 0; term < 4; ++term) {
    float value = Floats(start).at[min(first + term, count - 1u) * stride];
    run[term] = first + term < count ? value : 0.0;
  }
  return run;
}

// The kernel defines it.
vec4 load_query_run(uint head, uint first);

// Leaves a thread with the scores of four positions in a row.
void score_page(Rows keys, uint first_head, uint heads, uint positions) {
  uint thread = gl_LocalInvocationID.x;
  clear_tile();
  for (uint first = 0; first < keys.width; first += kChainTerms) {
    uint term = first + thread % 8u * 4u;
    for (uint at = thread; at < kHeads * 8u; at += 128u)
      left[at] = load_query_run(min(first_head + at / 8u, heads - 1u), term);
    [[unroll]] for (uint turn = 0; turn < 8; ++turn) {
      uint column = turn * 16u + thread / 8u;
      uint position = min(column % 32u * 4u + column / 32u, positions - 1u);
      partial[thread % 8u * kColumnStride + column] = load_run(row_of(keys, position), term, keys.width, 1u);
    }
    add_chains();
  }
}

// Turns the scores into weights. Each four threads get one head's maximum and total.
vec2 weigh_page(uint positions, float score_scale) {
  uint summed = min(gl_LocalInvocationID.x / 4u, kHeads - 1u) * kHeadStride;
  bvec4 exists = lessThan(lane() * 4u + uvec4(0, 1, 2, 3), uvec4(positions));
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
    tile[own] = mix(vec4(minus_infinity()), product(tile[own], vec4(score_scale)), exists);
    partial[own_head(own) * kHeadStride + lane()] = tile[own];
  }
  barrier();
  float maximum = minus_infinity();
  for (uint run = gl_LocalInvocationID.x % 4u; run < 32u; run += 4u) {
    vec4 scores = partial[summed + run];
    maximum = larger(larger(larger(larger(maximum, scores.x), scores.y), scores.z), scores.w);
  }
  maximum = larger(maximum, subgroupShuffleXor(maximum, 1u));
  maximum = larger(maximum, subgroupShuffleXor(maximum, 2u));
  if (gl_LocalInvocationID.x % 4u == 0u) page_maxima[gl_LocalInvocationID.x / 4u] = maximum;
  barrier();
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
    vec4 below = tile[own] - page_maxima[own_head(own)];
    tile[own] = vec4(exponential(below.x), exponential(below.y), exponential(below.z), exponential(below.w));
    partial[own_head(own) * kHeadStride + lane()] = tile[own];
  }
  barrier();
  return vec2(maximum, sum_of_128(summed));
}

void sum_values(Rows values, uint positions, Rows joined_sums, uint heads, bool is_first_page) {
  vec4 weights[kMostThreadHeads];
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) weights[own] = tile[own];
  for (uint first_column = 0; first_column < values.width; first_column += 128u) {
    Address column = past_floats(values.start, min(first_column + gl_LocalInvocationID.x, values.width - 1u), 1u);
    clear_tile();
    for (uint first = 0; first < positions; first += kChainTerms) {
      [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
        if (lane() / 8u == first / kChainTerms) left[own_head(own) * 8u + lane() % 8u] = weights[own];
      }
      [[unroll]] for (uint run = 0; run < 8; ++run)
        partial[run * kColumnStride + gl_LocalInvocationID.x] =
            load_run(column, first + run * 4u, positions, values.stride);
      add_chains();
    }
    [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
      WrittenFloats sums = WrittenFloats(row_of(joined_sums, own_head(own)));
      vec3 join = vec3(0.0, shares[own_head(own)]);
      [[unroll]] for (uint further = 0; further < 4; ++further) {
        uint at = first_column + further * 32u + lane();
        if (at < values.width && own_head(own) < heads)
          sums.at[at] = is_first_page ? tile[own][further] : joined(join, sums.at[at], tile[own][further]);
      }
    }
  }
}

// Joins a page to the sums of the heads from 'first_head' on. Each four threads have one head's maximum and total.
void add_page(Rows keys, Rows values, uint positions, float score_scale, uint first_head, uint heads, Rows sums,
              bool is_first_page, inout vec2 scale) {
  score_page(keys, first_head, heads, positions);
  vec2 page_scale = weigh_page(positions, score_scale);
  vec3 join = softmax_join(scale.x, page_scale.x);
  scale = is_first_page ? page_scale : vec2(join.x, joined(join, scale.y, page_scale.y));
  if (gl_LocalInvocationID.x % 4u == 0u) shares[gl_LocalInvocationID.x / 4u] = join.yz;
  barrier();
  sum_values(values, positions, sums, heads - first_head, is_first_page);
}
