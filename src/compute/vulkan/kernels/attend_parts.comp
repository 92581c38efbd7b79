// Workgroup (x, y, z) has some heads, a part of a context and a row.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"
#include "pages.glsl"

vec4 load_query_run(uint head, uint first) {
  uint shared_width = attention.entry_width - attention.latent_width;
  Address folded = past_floats(attention.latents, gl_WorkGroupID.z * attention.heads + head, attention.latent_width);
  Address shared_key = past_floats(row_of(attention.queries, gl_WorkGroupID.z),
                                   head * (attention.key_width + shared_width) + attention.key_width, 1u);
  vec4 run;
  [[unroll]] for (uint term = 0; term < 4; ++term) {
    uint at = min(first + term, attention.entry_width - 1u);
    Address address = at < attention.latent_width ? folded + 4u * at : shared_key + 4u * (at - attention.latent_width);
    float value = Floats(address).at[0];
    run[term] = first + term < attention.entry_width ? value : 0.0;
  }
  return run;
}

void main() {
  Context context = Contexts(attention.contexts).at[gl_WorkGroupID.z];
  uint first_page = gl_WorkGroupID.y * part_pages_of(context);
  uint end_page = min(first_page + part_pages_of(context), pages_of(context));
  if (first_page >= end_page) return;
  uint first_head = gl_WorkGroupID.x * kHeads;
  uint first_slot = (context.first_part + gl_WorkGroupID.y) * attention.heads + first_head;
  uint latent_width = attention.latent_width;
  uint entry_width = attention.entry_width;
  Rows sums = Rows(past_floats(attention.sums, first_slot, latent_width), latent_width, latent_width);

  vec2 scale = vec2(0.0);
  for (uint page = first_page; page < end_page; ++page) {
    Address entries = Addresses(attention.pages).at[context.first_page + page];
    add_page(Rows(entries, entry_width, entry_width), Rows(entries, entry_width, latent_width),
             min(context.positions - page * kPagePositions, kPagePositions), attention.score_scale, first_head,
             attention.heads, sums, page == first_page, scale);
  }
  uint summed_head = gl_LocalInvocationID.x / 4u;
  if (gl_LocalInvocationID.x % 4u == 0u && summed_head < kHeads && first_head + summed_head < attention.heads) {
    WrittenFloats written = WrittenFloats(past_floats(attention.scales, first_slot + summed_head, 2u));
    written.at[0] = scale.x;
    written.at[1] = scale.y;
  }
}
