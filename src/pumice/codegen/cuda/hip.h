// What the emitter calls, for clang. Its built-ins need none of ROCm's headers or libraries.
#pragma clang fp contract(off)
#define INLINE static inline __attribute__((device, always_inline))
#define KERNEL(threads) extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads)))
#define SHARED __attribute__((shared))
#include "types.h"
INLINE u32 thread() { return __builtin_amdgcn_workitem_id_x(); }
INLINE u32 group() { return __builtin_amdgcn_workgroup_id_x(); }
INLINE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
INLINE u32 from_lane(u32 x, u32 lane) { return __builtin_amdgcn_ds_bpermute(lane << 2, x); }
INLINE u32 shuffle(u32 x, u32 lane) { return from_lane(x, (thread() & 32u) | lane); }
INLINE u32 shuffle_xor(u32 x, u32 flip) { return from_lane(x, (thread() & 63u) ^ flip); }
INLINE u32 multiply_high(u32 a, u32 b) { return u64(a) * b >> 32; }
INLINE f32 from_half(f16 x) { return bits<_Float16>(x); }
INLINE f16 to_half(f32 x) { return bits<f16>(_Float16(x)); }
template <class T> INLINE T add(T a, T b) { return a + b; }
template <class T> INLINE T multiply(T a, T b) { return a * b; }
template <class T> INLINE T divide(T a, T b) { return a / b; }
INLINE f32 root(f32 x) { return __builtin_sqrtf(x); }
INLINE f64 root(f64 x) { return __builtin_sqrt(x); }
INLINE f32 power_of_two(f32 x) { return __builtin_exp2f(x); }
INLINE f32 logarithm(f32 x) { return __builtin_log2f(x); }
INLINE f32 fused(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fused(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
INLINE f32 whole(f32 x) { return __builtin_floorf(x); }
INLINE f64 whole(f64 x) { return __builtin_floor(x); }
template <class T> INLINE T clamp(T x, T a, T b) { return x > b ? b : x > a ? x : a; }
#define ATOMIC(name, call) \
  template <class T> INLINE T name(T* p, T x) { return call(p, x, __ATOMIC_RELAXED); }
ATOMIC(atomic_add, __atomic_fetch_add) ATOMIC(atomic_minimum, __atomic_fetch_min)
ATOMIC(atomic_maximum, __atomic_fetch_max) ATOMIC(atomic_and, __atomic_fetch_and)
ATOMIC(atomic_or, __atomic_fetch_or) ATOMIC(atomic_xor, __atomic_fetch_xor)
ATOMIC(atomic_exchange, __atomic_exchange_n)
template <class T> INLINE T atomic_compare(T* p, T x, T old) {
  __atomic_compare_exchange_n(p, &old, x, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return old;
}
