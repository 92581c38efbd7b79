// The rows that one round of latent attention is for.
#include "contexts.glsl"

layout(push_constant) uniform Attention {
  Rows queries;
  Address contexts;
  Address pages;
  Address latents;  // [row][head][latent]: first the folded queries, at last the summed latents.
  Address sums;     // [part][head][latent], weighted by exp(score - maximum).
  Address scales;   // [part][head]: that maximum, and the total of the weights.
  uint heads;
  uint key_width;
  uint latent_width;
  uint entry_width;
  float score_scale;
} attention;

const uint kMostParts = 128;

uint part_pages_of(Context context) { return divide_up(pages_of(context), kMostParts); }
