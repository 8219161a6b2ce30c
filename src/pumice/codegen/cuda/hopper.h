INLINE u32 shared_address(const Words* place) { return __cvta_generic_to_shared(place); }
INLINE void copy(Words* target, const void* source, bool is_read = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
    :: "r"(shared_address(target)), "l"(source), "r"(is_read ? 16 : 0) : "memory");
}
template <int pending> INLINE void await_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0; fence.proxy.async.shared::cta;"
    :: "n"(pending) : "memory");
}
INLINE void begin_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> INLINE void await_batches() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory"); }
INLINE void pin(f32& x) { asm volatile("" : "+f"(x) :: "memory"); }
INLINE void pin(i32& x) { asm volatile("" : "+r"(x) :: "memory"); }
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(r, m, i) r(c[m].at[i]), r(c[m].at[i + 1]), r(c[m].at[i + 2]), r(c[m].at[i + 3])
#define SUMS_16(r, m) SUMS_4(r, m, 0), SUMS_4(r, m, 4), SUMS_4(r, m + 1, 0), SUMS_4(r, m + 1, 4)
#define SUMS_32(r, m) SUMS_16(r, m), SUMS_16(r, m + 2)
#define SUMS_64(r, m) SUMS_32(r, m), SUMS_32(r, m + 4)
#define SUMS_128(r, m) SUMS_64(r, m), SUMS_64(r, m + 8)
#define START(name, T, r, Left, columns, sums, how, others, ...) \
  template <int left_turned, int right_turned> INLINE void name(Sums<T> (&c)[columns / 16], Left a, u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns how " {" NAMES_##sums "}, " others ";" \
      : SUMS_##sums(r, 0) : __VA_ARGS__); \
  }
// The operands after the sums are numbered from `n0` on.
#define FLOATS(name, how, columns, sums, n0, n1, n2, n3, n4, n5) \
  START(name, f32, "+f", u64, columns, sums, how, n0 ", " n1 ", 1, 1, 1, " n2 ", " n3, \
    "l"(a), "l"(b), "n"(left_turned), "n"(right_turned)) \
  START(name, f32, "+f", Words, columns, sums, how, "{" n0 ", " n1 ", " n2 ", " n3 "}, " n4 ", 1, 1, 1, " n5, \
    "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "n"(right_turned))
#define STARTS(columns, sums, n0, n1, ...) \
  FLOATS(start_float16, "k16.f32.f16.f16", columns, sums, n0, n1, __VA_ARGS__) \
  FLOATS(start_bfloat16, "k16.f32.bf16.bf16", columns, sums, n0, n1, __VA_ARGS__) \
  START(start_int8, i32, "+r", u64, columns, sums, "k32.s32.s8.s8", n0 ", " n1 ", 1", "l"(a), "l"(b))
STARTS(64, 32, "%32", "%33", "%34", "%35", "%36", "%37")
STARTS(128, 64, "%64", "%65", "%66", "%67", "%68", "%69")
STARTS(256, 128, "%128", "%129", "%130", "%131", "%132", "%133")
