// Takes the place of hopper.h, and follows the PTX manual. Nothing happens before a thread waits for it.
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
struct Task { void (*run)(const Task&); void* target; u64 a, b; u32 batch; u16 held[32]; };
struct Queue { Task tasks[256]; u32 first, last, batch; };
static Queue copies[1024], products[1024];
INLINE void later(Queue& queue, Task task) { task.batch = queue.batch, queue.tasks[queue.last++ % 256] = task; }
static void await(Queue& queue, u32 pending) {
  for (; queue.first != queue.last; ++queue.first) {
    const Task& task = queue.tasks[queue.first % 256];
    if (queue.batch - task.batch <= pending) break;
    task.run(task);
  }
}
INLINE u32 shared_address(const Words* place) { return (const char*)place - __start_shared; }
INLINE void copy(Words* target, const void* source, bool is_read = true) {
  *target = {{~0u, ~0u, ~0u, ~0u}};
  later(copies[thread_now], {[](const Task& x) { *(Words*)x.target = x.b ? *(Words*)x.a : Words{}; }, target, u64(source), is_read});
}
template <int pending> INLINE void await_copies() { ++copies[thread_now].batch, await(copies[thread_now], pending); }
INLINE void begin_mma() {}
INLINE void end_mma() { ++products[thread_now].batch; }
template <int pending> INLINE void await_batches() { await(products[thread_now], pending); }
template <class T> INLINE void pin(T&) {}

INLINE u16 element(u64 descriptor, bool is_turned, u32 across, u32 k) {
  const auto field = [&](int bit) { return u32(descriptor >> bit) % 16384 * 16; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  const u32 at = start + (is_turned ? across / 64 * leading + across % 64 * 2 + k / 8 * stride + k % 8 * 128
                                    : across / 8 * stride + across % 8 * 128 + k * 2);
  return descriptor >> 62 == 1 ? *(u16*)(__start_shared + (at ^ at / 128 % 8 * 16)) : ~0;
}
template <f32 (*widened)(u16), int left_turned, int right_turned, int count>
__attribute__((optimize("O2"))) static void multiply_tiles(const Task& task) {
  const u32 t = thread_now % 128;
  f32 left[2][16];
  for (u32 i = 0; i < 32; ++i) {
    const u32 row = t / 32 * 16 + t % 32 / 4 + i / 16 * 8;
    left[i / 16][i % 16] = widened(task.a ? element(task.a, left_turned, row, i % 16) : task.held[i]);
  }
  for (u32 i = 0; i < 4 * count; ++i) {
    f32* sums = (f32*)task.target + i / 2 * 4 + i % 2;
    f64 upper = sums[0], lower = sums[2];
    for (u32 k = 0; k < 16; ++k) {
      const f64 right = widened(element(task.b, right_turned, i / 2 * 8 + t % 4 * 2 + i % 2, k));
      upper += left[0][k] * right, lower += left[1][k] * right;
    }
    sums[0] = upper, sums[2] = lower;
  }
}
// A left operand in registers lies as that of `mma` does.
static inline Task holding(Task task, Words a) {
  const char* lanes = exchange(&a, sizeof a);
  for (u32 i = 0; i < 32; ++i) {
    task.held[i] = offer<Fragments>(lanes, thread_now % 32 / 4 * 4 + i % 8 / 2).a[i % 16 / 8 * 4 + i / 16 * 2 + i % 2];
  }
  return task;
}
#define START(name, widened) \
  template <int left, int right, int count> INLINE void name(Sums<f32> (&c)[count], u64 a, u64 b) { \
    later(products[thread_now], {multiply_tiles<widened, left, right, count>, c, a, b}); \
  } \
  template <int left, int right, int count> INLINE void name(Sums<f32> (&c)[count], Words a, u64 b) { \
    later(products[thread_now], holding({multiply_tiles<widened, left, right, count>, c, 0, b}, a)); \
  }
START(start_float16, from_half) START(start_bfloat16, from_bfloat)

template <int count> __attribute__((optimize("O2"))) static void multiply_bytes(const Task& task) {
  const u32 t = thread_now % 128;
  for (u32 i = 0; i < 8 * count; ++i) {
    const u32 row = t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + t % 4 * 2 + i % 2;
    i32& sum = ((i32*)task.target)[i];
    for (u32 k = 0; k < 16; ++k) sum = __dp4a(element(task.a, false, row, k), element(task.b, false, column, k), sum);
  }
}
template <int left, int right, int count> INLINE void start_int8(Sums<i32> (&c)[count], u64 a, u64 b) {
  static_assert(!left && !right, "the lines of int8 run along K");
  later(products[thread_now], {multiply_bytes<count>, c, a, b});
}
