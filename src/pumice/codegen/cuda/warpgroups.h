#include "hopper.h"
// An operand's start, the steps to its next block and to its next eight lines, and its swizzle. All count vectors.
INLINE u64 descriptor(const Words* first, u32 depth) {
  return shared_address(first) / 16 % 16384 | depth * 8 << 16 | 64ull << 32 | 1ull << 62;
}
#define WARPGROUP_PRODUCT(dtype) \
  template <int depth, bool left_along, bool right_along, int count> \
  INLINE void warpgroup_product_##dtype(Sums (&sums)[count], const Words* left, const Words* right) { \
    const u64 a = descriptor(left, depth), b = descriptor(right, depth); \
    begin_mma(); \
    _Pragma("unroll") for (int k = 0; k < depth / 16; ++k) \
      start_##dtype<!left_along, !right_along>(sums, a + k * (left_along ? 2 : 128), b + k * (right_along ? 2 : 128)); \
    end_mma(); \
  }
WARPGROUP_PRODUCT(float16) WARPGROUP_PRODUCT(bfloat16)
template <int pending, int count> INLINE void await_mma(Sums (&sums)[count]) {
  await_batches<pending>();
#pragma unroll
  for (int i = 0; i < 8 * count; ++i) pin(sums[i / 8].at[i % 8]);  // or they could be read too early
}
