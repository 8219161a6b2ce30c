#include "hopper.h"
template <class T> INLINE void copy(Words* target, const void* source, bool is_read, T fill) {
  if (is_read) copy(target, source); else *target = bits<Words>(fill);
}
// An operand's start, the steps to its next block and to its next eight lines, and its swizzle. All count vectors.
template <int lines, bool along> INLINE u64 operand(const Words* first, int step) {
  const u64 descriptor = shared_address(first) / 16 % 16384 | lines * 8 << 16 | 64ull << 32 | 1ull << 62;
  return descriptor + (along ? step / 4 * lines * 8 + step % 4 * 2 : step * 128);
}
struct Held { const Words* steps; };
template <int, bool> INLINE Words operand(Held matrices, int step) { return matrices.steps[step]; }
#define WARPGROUP_PRODUCT(dtype) \
  template <int steps, int left_lines, bool left_along, int right_lines, bool right_along, class Totals, class Left> \
  INLINE void warpgroup_product_##dtype(Totals& sums, Left left, const Words* right) { \
    begin_mma(); \
    _Pragma("unroll") for (int k = 0; k < steps; ++k) start_##dtype<!left_along, !right_along>( \
      sums, operand<left_lines, left_along>(left, k), operand<right_lines, right_along>(right, k)); \
    end_mma(); \
  }
WARPGROUP_PRODUCT(float16) WARPGROUP_PRODUCT(bfloat16) WARPGROUP_PRODUCT(int8)
template <int pending, class T, int count> INLINE void await_mma(Sums<T> (&sums)[count]) {
  await_batches<pending>();
#pragma unroll
  for (int i = 0; i < 8 * count; ++i) pin(sums[i / 8].at[i % 8]);  // or they could be read too early
}
