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
#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(m, i) "+f"(c[m].at[i]), "+f"(c[m].at[i + 1]), "+f"(c[m].at[i + 2]), "+f"(c[m].at[i + 3])
#define SUMS_16(m) SUMS_4(m, 0), SUMS_4(m, 4), SUMS_4(m + 1, 0), SUMS_4(m + 1, 4)
#define SUMS_32(m) SUMS_16(m), SUMS_16(m + 2)
#define SUMS_64(m) SUMS_32(m), SUMS_32(m + 4)
#define SUMS_128(m) SUMS_64(m), SUMS_64(m + 8)
#define START(name, type, columns, sums, others) \
  template <int left_turned, int right_turned> INLINE void name(Sums (&c)[columns / 16], u64 a, u64 b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type \
      " {" NAMES_##sums "}, " others ";" : SUMS_##sums(0) : "l"(a), "l"(b), "n"(left_turned), "n"(right_turned)); \
  }
#define STARTS(name, type) \
  START(name, type, 64, 32, "%32, %33, 1, 1, 1, %34, %35") \
  START(name, type, 128, 64, "%64, %65, 1, 1, 1, %66, %67") \
  START(name, type, 256, 128, "%128, %129, 1, 1, 1, %130, %131")
STARTS(start_float16, "f16") STARTS(start_bfloat16, "bf16")
