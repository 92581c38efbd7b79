// Workgroup (x, y, z) has some of the latent's columns, a head and a row, and a thread for each part of the context.
#version 460
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "attention.glsl"

layout(local_size_x = 128) in;

shared vec2 scales[kMostParts];
shared vec4 joins[kMostParts];

void main() {
  Context context = Contexts(attention.contexts).at[gl_WorkGroupID.z];
  uint parts = divide_up(pages_of(context), part_pages_of(context));
  uint first_slot = context.first_part * attention.heads + gl_WorkGroupID.y;
  uint own_part = gl_LocalInvocationID.x;
  if (own_part < parts) {
    Floats scale = Floats(past_floats(attention.scales, first_slot + own_part * attention.heads, 2u));
    scales[own_part] = vec2(scale.at[0], scale.at[1]);
  }
  barrier();
  if (own_part < parts) {
    float earlier_maximum = minus_infinity();
    for (uint part = 0; part < own_part; ++part) earlier_maximum = larger(earlier_maximum, scales[part].x);
    joins[own_part] = vec4(softmax_join(earlier_maximum, scales[own_part].x), 0.0);
  }
  barrier();
  uint column = gl_GlobalInvocationID.x;
  if (column >= attention.latent_width) return;
  Floats sums = Floats(past_floats(attention.sums, first_slot, attention.latent_width));
  float total = scales[0].y;
  float sum = sums.at[column];
  for (uint part = 1; part < parts; ++part) {
    total = joined(joins[part].xyz, total, scales[part].y);
    sum = joined(joins[part].xyz, sum, sums.at[part * attention.heads * attention.latent_width + column]);
  }
  uint slot = gl_WorkGroupID.z * attention.heads + gl_WorkGroupID.y;
  WrittenFloats(past_floats(attention.latents, slot, attention.latent_width)).at[column] =
      product(sum, reciprocal(total));
}
