INLINE f32 from_half(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
INLINE f16 to_half(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
INLINE f32 divide(f32 a, f32 b) { f32 y; asm("div.approx.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE f32 root(f32 x) { f32 y; asm("sqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE f32 power_of_two(f32 x) { f32 y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#define PAIR(name, type) INLINE u32 name(f32 low, f32 high) { \
  u32 y; asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(y) : "f"(high), "f"(low)); return y; \
}
PAIR(pair_float16, "f16") PAIR(pair_bfloat16, "bf16")
#define LOAD_SQUARES(name, how) INLINE Words name(const Words* line) { \
  Words y; \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
    : "=r"(y.at[0]), "=r"(y.at[1]), "=r"(y.at[2]), "=r"(y.at[3]) \
    : "r"(u32(__cvta_generic_to_shared(line))) : "memory"); \
  return y; \
}
LOAD_SQUARES(load_squares, "") LOAD_SQUARES(load_turned_squares, ".trans")
#define MULTIPLY_ADD(name, T, sum, how) INLINE void name(Words a, u32 b0, u32 b1, T* c) { \
  asm volatile("mma.sync.aligned." how " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
    : sum(c[0]), sum(c[1]), sum(c[2]), sum(c[3]) \
    : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1)); \
}
MULTIPLY_ADD(multiply_add_float16, f32, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
MULTIPLY_ADD(multiply_add_bfloat16, f32, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
MULTIPLY_ADD(multiply_add_int8, i32, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
