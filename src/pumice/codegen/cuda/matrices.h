// A matrix is 16 by 16, in four squares: upper left, lower left, upper right and lower right. Of
// each, a warp's thread t holds two neighbours in line t / 4. In a right operand those lines are columns.
// An operand of int8 has two elements in the place of each.
template <class T> struct Sums { T at[8]; };
template <class T> INLINE Sums<T> filled(T x) { return {{x, x, x, x, x, x, x, x}}; }
INLINE Sums<f32> add(Sums<f32> a, Sums<f32> b) {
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
template <class T> INLINE void store_matrix(Words* first, u32 pitch, Sums<T> x) {
#pragma unroll
  for (u32 square = 0; square < 4; ++square) {
    Words* line = first + (square % 2 * 8 + thread() % 32 / 4) * pitch;
    const Lanes<u32, 2> pair = {{bits<u32>(x.at[2 * square]), bits<u32>(x.at[2 * square + 1])}};
    ((Lanes<u32, 2>*)line)[square / 2 * 4 + thread() % 4] = pair;
  }
}
#define PRODUCT(dtype, T) INLINE Sums<T> product_##dtype(Words a, Words b, Sums<T> c) { \
  multiply_add_##dtype(a, b.at[0], b.at[1], c.at); \
  multiply_add_##dtype(a, b.at[2], b.at[3], c.at + 4); \
  return c; \
}
PRODUCT(float16, f32) PRODUCT(bfloat16, f32) PRODUCT(int8, i32)
#define AS_LEFT(dtype) INLINE Words as_left_##dtype(Sums<f32> x) { \
  return {{pair_##dtype(x.at[0], x.at[1]), pair_##dtype(x.at[2], x.at[3]), \
           pair_##dtype(x.at[4], x.at[5]), pair_##dtype(x.at[6], x.at[7])}}; \
}
AS_LEFT(float16) AS_LEFT(bfloat16)
