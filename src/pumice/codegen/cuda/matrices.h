// A matrix is 16 by 16, in four squares: upper left, lower left, upper right and lower right. Of
// each, a warp's thread t holds two neighbours in line t / 4. In a right operand those lines are columns.
struct Sums { f32 at[8]; };
INLINE Sums filled(f32 x) { return {{x, x, x, x, x, x, x, x}}; }
INLINE Sums add(Sums a, Sums b) {
#pragma unroll
  for (int i = 0; i < 8; ++i) a.at[i] = add(a.at[i], b.at[i]);
  return a;
}
template <bool is_left, bool by_columns> INLINE Words load_matrix(const Words* first, u32 pitch) {
  const u32 square = thread() % 32 / 8, down = square % 2, across = square / 2;
  const u32 line = 8 * (by_columns ? across : down) + thread() % 8;
  const Words* own = first + (line * pitch + (by_columns ? down : across));
  return is_left == by_columns ? load_turned_squares(own) : load_squares(own);
}
INLINE void store_matrix(Words* first, u32 pitch, Sums x) {
#pragma unroll
  for (u32 square = 0; square < 4; ++square) {
    Words* line = first + (square % 2 * 8 + thread() % 32 / 4) * pitch;
    const Lanes<u32, 2> pair = {{bits<u32>(x.at[2 * square]), bits<u32>(x.at[2 * square + 1])}};
    ((Lanes<u32, 2>*)line)[square / 2 * 4 + thread() % 4] = pair;
  }
}
#define PRODUCT(dtype) INLINE Sums product_##dtype(Words a, Words b, Sums c) { \
  multiply_add_##dtype(a, b.at[0], b.at[1], c.at); \
  multiply_add_##dtype(a, b.at[2], b.at[3], c.at + 4); \
  return c; \
}
PRODUCT(float16) PRODUCT(bfloat16)
