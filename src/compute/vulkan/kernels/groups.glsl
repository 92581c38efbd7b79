// A group is the 32 weights of one chain. For formats other than F32, in rows that begin at a whole word.

const uint kGroupQuads = kFormat == kBf16 ? 4u : kFormat == kPackedBf16 ? 3u : kFormat == kInt8 ? 2u : 1u;

struct StoredGroup {
  uvec4 quads[4];
  // MXFP4's scale, in the word that holds it. To take it out at once would be to wait for the read.
  uint scale_word;
  uint scale_shift;
};

StoredGroup load_group(Job job, uint index, uint group) {
  StoredGroup stored;
  Address start = values_of(job, index) + group * kGroupQuads * 16u;
  [[unroll]] for (uint quad = 0; quad < 4; ++quad) {
    if (quad >= kGroupQuads) {
      stored.quads[quad] = uvec4(0u);
    } else if (kLoadsQuads) {
      stored.quads[quad] = WordQuads(start).at[quad];
    } else {
      Words words = Words(start);
      stored.quads[quad] =
          uvec4(words.at[4 * quad], words.at[4 * quad + 1], words.at[4 * quad + 2], words.at[4 * quad + 3]);
    }
  }
  Address scale = scale_of(job, index, group);
  uint lead = uint(scale) % 4u;  // Subtracted, since masking an address crashes lavapipe at subgroups of 16.
  stored.scale_shift = 8u * lead;
  stored.scale_word = 0u;
  if (kFormat == kMxfp4) stored.scale_word = Words(scale - lead).at[0];
  return stored;
}

vec2 scale_factors(StoredGroup stored) { return scale_factors(stored.scale_word >> stored.scale_shift & 255u); }

// Expands a packed group's codes to high bytes, in quads 2 and 3. Groups come in ascending order, and may have gaps.
void patch_group(Job job, uint group, inout PatchCursor cursor, inout StoredGroup stored) {
  if (kFormat != kPackedBf16) return;
  uvec4 codes = stored.quads[2];
  stored.quads[2] = (codes & 0x07070707u) + cursor.bases | codes << 4 & 0x80808080u;
  stored.quads[3] = (codes >> 4 & 0x07070707u) + cursor.bases | codes & 0x80808080u;
  while (cursor.next >> 13 <= group) {
    uint place = packed_place_of(cursor.next >> 8);
    uvec4 change = uvec4(cursor.next >> 13 == group ? ((cursor.bases ^ cursor.next) & 255u) << place % 4u * 8u : 0u);
    stored.quads[2] ^= mix(uvec4(0u), change, equal(uvec4(place / 4u), uvec4(0, 1, 2, 3)));
    stored.quads[3] ^= mix(uvec4(0u), change, equal(uvec4(place / 4u), uvec4(4, 5, 6, 7)));
    read_patch(job, cursor);
  }
}

// The weights of a group's columns from 4 x `run` on. MXFP4's scale is left for the chain's sum.
vec4 decode_run(StoredGroup stored, uint run) {
  if (kFormat == kBf16) {
    uvec2 pairs = run % 2u == 0u ? stored.quads[run / 2u].xy : stored.quads[run / 2u].zw;
    return uintBitsToFloat(uvec4(pairs.x << 16, pairs.x & 0xffff0000u, pairs.y << 16, pairs.y & 0xffff0000u));
  }
  if (kFormat == kPackedBf16) {
    uint word = packed_place_of(4u * run) / 4u;
    uint low = stored.quads[word / 4u][word % 4u];
    uint high = stored.quads[2u + word / 4u][word % 4u];
    uint even = low & 0x00ff00ffu | high << 8 & 0xff00ff00u;
    uint odd = low >> 8 & 0x00ff00ffu | high & 0xff00ff00u;
    return uintBitsToFloat(uvec4(even << 16, odd << 16, even & 0xffff0000u, odd & 0xffff0000u));
  }
  if (kFormat == kInt8) return vec4(ivec4(stored.quads[run / 4u][run % 4u]) << ivec4(24, 16, 8, 0) >> 24);
  uint word = stored.quads[0][run / 2u];
  uvec4 pairs =
      uvec4(lower_codes(word) << 8, upper_codes(word) << 8, lower_codes(word), upper_codes(word)) & 0xff00ff00u;
  return vec4(unpackHalf2x16(pairs.x)[run % 2u], unpackHalf2x16(pairs.y)[run % 2u], unpackHalf2x16(pairs.z)[run % 2u],
              unpackHalf2x16(pairs.w)[run % 2u]);
}
