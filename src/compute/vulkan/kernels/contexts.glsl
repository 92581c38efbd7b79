// What each row of a round attends to. See compute/gpu_rounds.h.

struct Context {
  uint first_page;
  uint positions;
  uint first_part;
};
layout(buffer_reference, buffer_reference_align = 4, std430) readonly buffer Contexts { Context at[]; };

uint pages_of(Context context) { return divide_up(context.positions, kPagePositions); }
