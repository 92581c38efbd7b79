// Workgroup (x, y) has some queries and a head. To pages.glsl, those queries are its heads.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "pages.glsl"

// The widths are one head's.
layout(push_constant) uniform Plain {
  Rows queries;
  Rows keys;
  Rows values;
  Rows results;
  uint query_count;
  uint positions;
  float score_scale;
} plain;

Rows head_from(Rows rows, uint first_row) {
  return Rows(past_floats(row_of(rows, first_row), gl_WorkGroupID.y, rows.width), rows.stride, rows.width);
}

vec4 load_query_run(uint query, uint first) {
  return load_run(head_from(plain.queries, query).start, first, plain.queries.width, 1u);
}

void main() {
  uint first_query = gl_WorkGroupID.x * kHeads;
  Rows sums = head_from(plain.results, first_query);
  vec2 scale = vec2(0.0);
  for (uint first = 0; first < plain.positions; first += kPagePositions) {
    add_page(head_from(plain.keys, first), head_from(plain.values, first), min(plain.positions - first, kPagePositions),
             plain.score_scale, first_query, plain.query_count, sums, first == 0u, scale);
  }
  if (gl_LocalInvocationID.x % 4u == 0u) page_maxima[gl_LocalInvocationID.x / 4u] = reciprocal(scale.y);
  barrier();
  // Each thread has the sums that it wrote.
  [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) {
    WrittenFloats row = WrittenFloats(row_of(sums, own_head(own)));
    for (uint at = lane(); at < sums.width && first_query + own_head(own) < plain.query_count; at += 32u)
      row.at[at] = product(row.at[at], page_maxima[own_head(own)]);
  }
}
