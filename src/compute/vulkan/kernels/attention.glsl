// The rows that one round of latent attention is for. See compute/gpu_rounds.h.

struct Context {
  uint first_page;
  uint positions;
  uint first_part;
};
layout(buffer_reference, buffer_reference_align = 4, std430) readonly buffer Contexts { Context at[]; };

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

const uint kPagePositions = 128;
const uint kMostParts = 128;

uint pages_of(Context context) { return divide_up(context.positions, kPagePositions); }
uint part_pages_of(Context context) { return divide_up(pages_of(context), kMostParts); }
