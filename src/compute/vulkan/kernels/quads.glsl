// Sums by four neighbouring threads, which every size of subgroup keeps together. The kernel declares `partial`.

// The sum over one row of the 128 terms from partial[first] on. All four threads get it.
float sum_of_128(uint first) {
  uint at = first + gl_LocalInvocationID.x % 4u;
  vec4 sums = ((partial[at] + partial[at + 16u]) + (partial[at + 8u] + partial[at + 24u])) +
              ((partial[at + 4u] + partial[at + 20u]) + (partial[at + 12u] + partial[at + 28u]));
  sums += subgroupShuffleXor(sums, 2u);
  sums += subgroupShuffleXor(sums, 1u);
  return (sums.x + sums.z) + (sums.y + sums.w);
}
