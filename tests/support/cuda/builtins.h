// What CUDA gives a kernel, for this processor. It takes the place of ptx.h, and follows the PTX manual.
extern "C" { extern u32 thread_now, group_now; void wait_for(int); const char* exchange(const void*, int); }
struct Position { u32 x; };
#define threadIdx (Position{thread_now})
#define blockIdx (Position{group_now})
template <class T> INLINE T offer(const char* lanes, u32 lane) { return *(const T*)(lanes + 32 * lane); }
INLINE void __syncthreads() { wait_for(1); }
INLINE void __syncwarp() { wait_for(2); }
INLINE u32 __shfl_sync(u32, u32 x, u32 lane) { return offer<u32>(exchange(&x, 4), lane % 32); }
INLINE u32 __shfl_xor_sync(u32, u32 x, u32 flip) { return __shfl_sync(0, x, thread_now ^ flip); }
static inline bool __any_sync(u32, u32 x) {
  const char* lanes = exchange(&x, 4);
  for (u32 lane = 0; lane < 32; ++lane) x |= offer<u32>(lanes, lane);
  return x;
}
static inline i32 __dp4a(i32 a, i32 b, u32 total) {
  for (u32 bit = 0; bit < 32; bit += 8) total += i8(a >> bit) * i8(b >> bit);
  return total;
}
INLINE u32 __umulhi(u32 a, u32 b) { return u64(a) * b >> 32; }
#define __fadd_rn(a, b) a + b
#define __dadd_rn(a, b) a + b
#define __fmul_rn(a, b) a * b
#define __dmul_rn(a, b) a * b
#define __log2f __builtin_log2f
#define sqrt __builtin_sqrt
#define floor __builtin_floor
#define fmin __builtin_fmin
#define fmax __builtin_fmax
INLINE f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
#define UPDATE(name, value) template <class T> INLINE T name(T* p, T x, T y = 0) { T old = *p; *p = value; return old; }
UPDATE(atomicAdd, old + x) UPDATE(atomicMin, x < old ? x : old) UPDATE(atomicMax, x > old ? x : old)
UPDATE(atomicAnd, old & x) UPDATE(atomicOr, old | x) UPDATE(atomicXor, old ^ x) UPDATE(atomicExch, x)
UPDATE(atomicCAS, old == x ? y : old)

INLINE f32 from_half(f16 x) { return bits<_Float16>(x); }
INLINE f16 to_half(f32 x) { return bits<f16>(_Float16(x)); }
INLINE f32 from_bfloat(u16 x) { return bits<f32>(u32(x) << 16); }
INLINE u32 pair_float16(f32 low, f32 high) { return to_half(low) | u32(to_half(high)) << 16; }
INLINE u32 to_bfloat(f32 x) { return x != x ? 0x7FFF : (bits<u32>(x) + 0x7FFF + (bits<u32>(x) >> 16 & 1)) >> 16; }
INLINE u32 pair_bfloat16(f32 low, f32 high) { return to_bfloat(low) | to_bfloat(high) << 16; }
INLINE f32 divide(f32 a, f32 b) { return a / b; }
INLINE f32 root(f32 x) { return __builtin_sqrtf(x); }
INLINE f32 power_of_two(f32 x) { return __builtin_exp2f(x); }

// Lanes 8i to 8i + 7 point at the rows of square i. Lane t gets two neighbours of row t / 4.
static inline Words squares(const Words* line, bool is_turned) {
  const char* lanes = exchange(&line, 8);
  const u32 t = thread_now % 32;
  Lanes<u16, 8> y;
  for (u32 i = 0; i < 8; ++i) {
    const u32 row = t / 4, column = t % 4 * 2 + i % 2;
    y.at[i] = offer<const u16*>(lanes, i / 2 * 8 + (is_turned ? column : row))[is_turned ? row : column];
  }
  return bits<Words>(y);
}
INLINE Words load_squares(const Words* line) { return squares(line, false); }
INLINE Words load_turned_squares(const Words* line) { return squares(line, true); }

struct Fragments { u16 a[8], b[4]; };
static inline void multiply_add(Words a, u32 b0, u32 b1, f32* c, f32 (*widened)(u16)) {
  const u32 own[] = {a.at[0], a.at[1], a.at[2], a.at[3], b0, b1}, t = thread_now % 32;
  const char* lanes = exchange(own, sizeof own);
  for (u32 i = 0; i < 4; ++i) {
    const u32 row = t / 4 + i / 2 * 8, column = t % 4 * 2 + i % 2;
    f64 sum = c[i];
    for (u32 k = 0; k < 16; ++k) {
      const u16 left = offer<Fragments>(lanes, row % 8 * 4 + k % 8 / 2).a[k / 8 * 4 + row / 8 * 2 + k % 2];
      const u16 right = offer<Fragments>(lanes, column * 4 + k % 8 / 2).b[k / 8 * 2 + k % 2];
      sum += f64(widened(left)) * widened(right);
    }
    c[i] = sum;
  }
}
static inline void multiply_add_int8(Words a, u32 b0, u32 b1, i32* c) {
  const u32 own[] = {a.at[0], a.at[1], a.at[2], a.at[3], b0, b1}, t = thread_now % 32;
  const u32* lanes = (const u32*)exchange(own, sizeof own);
  for (u32 i = 0; i < 4; ++i) {
    const u32 row = t / 4 + i / 2 * 8, column = t % 4 * 2 + i % 2;
    for (u32 word = 0; word < 8; ++word) {
      const u32 left = lanes[(row % 8 * 4 + word % 4) * 8 + word / 4 * 2 + row / 8];
      c[i] = __dp4a(left, lanes[(column * 4 + word % 4) * 8 + 4 + word / 4], c[i]);
    }
  }
}
#define multiply_add_float16(...) multiply_add(__VA_ARGS__, from_half)
#define multiply_add_bfloat16(...) multiply_add(__VA_ARGS__, from_bfloat)
