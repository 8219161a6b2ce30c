// What the emitter calls, for NVRTC.
#define INLINE static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads)
#define SHARED __shared__
#include "types.h"
#include "ptx.h"
INLINE u32 thread() { return threadIdx.x; }
INLINE u32 group() { return blockIdx.x; }
INLINE void barrier() { __syncthreads(); }
INLINE void subgroup_barrier() { __syncwarp(); }
INLINE u32 shuffle(u32 x, u32 lane) { return __shfl_sync(~0u, x, lane); }
INLINE u32 shuffle_xor(u32 x, u32 flip) { return __shfl_xor_sync(~0u, x, flip); }
INLINE bool any(bool x) { return __any_sync(~0u, x); }
INLINE i32 dot(u32 a, u32 b, i32 total) { return __dp4a(i32(a), i32(b), total); }
INLINE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
INLINE f32 add(f32 a, f32 b) { return __fadd_rn(a, b); }
INLINE f64 add(f64 a, f64 b) { return __dadd_rn(a, b); }
INLINE f32 multiply(f32 a, f32 b) { return __fmul_rn(a, b); }
INLINE f64 multiply(f64 a, f64 b) { return __dmul_rn(a, b); }
INLINE f64 divide(f64 a, f64 b) { return a / b; }
INLINE f64 root(f64 x) { return sqrt(x); }
INLINE f32 logarithm(f32 x) { return __log2f(x); }
template <class T> INLINE T fused(T a, T b, T c) { return fma(a, b, c); }
template <class T> INLINE T whole(T x) { return floor(x); }
template <class T> INLINE T clamp(T x, T a, T b) { return fmin(fmax(x, a), b); }
#define ATOMIC(name, call) template <class T> INLINE T name(T* p, T x) { return call(p, x); }
ATOMIC(atomic_add, atomicAdd) ATOMIC(atomic_minimum, atomicMin) ATOMIC(atomic_maximum, atomicMax)
ATOMIC(atomic_and, atomicAnd) ATOMIC(atomic_or, atomicOr) ATOMIC(atomic_xor, atomicXor)
ATOMIC(atomic_exchange, atomicExch)
template <class T> INLINE T atomic_compare(T* p, T x, T old) { return atomicCAS(p, old, x); }
