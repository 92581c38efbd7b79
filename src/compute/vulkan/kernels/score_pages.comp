// Workgroup (x, y) has a page of index keys and a row. A tile of heads is one chain of their sum.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "contexts.glsl"
#include "pages.glsl"

layout(push_constant) uniform Scoring {
  Rows queries;
  Rows head_weights;
  Rows scores;
  Address contexts;
  Address pages;
  uint key_width;
} scoring;

vec4 load_query_run(uint head, uint first) {
  Address query = past_floats(row_of(scoring.queries, gl_WorkGroupID.y), head, scoring.key_width);
  return load_run(query, first, scoring.key_width, 1u);
}

void score_page_of(Context context, uint page) {
  Rows keys = Rows(Addresses(scoring.pages).at[context.first_page + page], scoring.key_width, scoring.key_width);
  uint positions = min(context.positions - page * kPagePositions, kPagePositions);
  uint heads = scoring.head_weights.width;
  Floats weights = Floats(row_of(scoring.head_weights, gl_WorkGroupID.y));
  uint position = gl_LocalInvocationID.x;
  float score = 0.0;
  for (uint first_head = 0; first_head < heads; first_head += kHeads) {
    score_page(keys, first_head, heads, positions);
    [[unroll]] for (uint own = 0; own < kThreadHeads; ++own) partial[own_head(own) * kHeadStride + lane()] = tile[own];
    barrier();
    float chain = 0.0;
    for (uint head = 0; head < min(heads - first_head, kHeads); ++head) {
      float match = partial[head * kHeadStride + position / 4u][position % 4u];
      chain = fma(weights.at[first_head + head], match < 0.0 ? 0.0 : match, chain);
    }
    score += chain;
    barrier();
  }
  if (position < positions)
    WrittenFloats(row_of(scoring.scores, gl_WorkGroupID.y)).at[page * kPagePositions + position] = score;
}

void main() {
  Context context = Contexts(scoring.contexts).at[gl_WorkGroupID.y];
  for (uint page = gl_WorkGroupID.x; page < pages_of(context); page += gl_NumWorkGroups.x) score_page_of(context, page);
}
