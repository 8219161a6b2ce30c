// Stands in for libcuda, with one card whose kernels are libraries for this processor.
// It is as late as CUDA may be: work waits until someone waits for it, and a graph's nodes run last first.
#include <dlfcn.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

using namespace std;
enum { OK, INVALID_VALUE, NO_CONTEXT = 201, BAD_IMAGE = 200, NOT_READY = 600, FAILED = 719 };
struct Kernel { void (*run)(void**); const int* sizes; void (*new_group)(); };
struct Launch { Kernel* kernel; unsigned grid[3], block[3], shared; void** arguments; };
struct End { size_t x, y, z, level; int kind; char *host, *device; void* unused[2]; size_t pitch[2]; };
struct Box { End from, to; size_t width, height, depth; };
typedef function<void()> Work;
struct Node { Work work; vector<size_t> after; };
typedef vector<Node> Graph;
typedef deque<Work> Stream;
struct Event { double time; Stream* stream; int pending; };

static recursive_mutex lock_;
static thread_local int pushed;
static int fault, alive, context;
static double now;
static map<char*, size_t> blocks;
static vector<Stream*> streams;

// The threads of one group take turns

enum State { READY, AT_BARRIER, IN_WARP, DONE };
struct Thread { ucontext_t place; State state; int turns; };
static Thread threads[1024];
static ucontext_t scheduler;
static char stacks[1024][1 << 17], offers[2][1024][32];
static const Kernel* running;
static void** running_arguments;

extern "C" {
unsigned thread_now, group_now;
void wait_for(int state) {
  threads[thread_now].state = State(state);
  swapcontext(&threads[thread_now].place, &scheduler);
}
// What each lane of the warp has offered, 32 bytes apart.
const char* exchange(const void* own, int size) {
  auto& lanes = offers[threads[thread_now].turns++ % 2];
  memcpy(lanes[thread_now], own, size);
  wait_for(IN_WARP);
  return lanes[thread_now / 32 * 32];
}
}

static bool wake(Thread* first, Thread* last, State state) {
  auto is_there = [&](Thread& x) { return x.state == state; };
  auto is_away = [&](Thread& x) { return x.state != state && x.state != DONE; };
  if (none_of(first, last, is_there) || any_of(first, last, is_away)) return false;
  for (; first != last; ++first) if (is_there(*first)) first->state = READY;
  return true;
}

static void run_group(unsigned count) {
  for (unsigned i = 0; i < count; ++i) {
    getcontext(&threads[i].place);
    threads[i].place.uc_stack = {stacks[i], 0, sizeof stacks[i]};
    threads[i].state = READY, threads[i].turns = 0;
    makecontext(&threads[i].place, [] { running->run(running_arguments), wait_for(DONE); }, 0);
  }
  do {  // one warp runs as far as it can, so a missing barrier shows
    for (unsigned warp = 0; warp < count; warp += 32) {
      unsigned end = min(warp + 32, count);
      do for (thread_now = warp; thread_now < end; ++thread_now) {
        if (threads[thread_now].state == READY) swapcontext(&scheduler, &threads[thread_now].place);
      } while (wake(threads + warp, threads + end, IN_WARP));
    }
  } while (wake(threads, threads + count, AT_BARRIER));
  if (any_of(threads, threads + count, [](Thread& x) { return x.state != DONE; })) {
    fputs("the threads of a warp wait at different places\n", stderr);
    fault = FAILED;
  }
}

static Work launching(Launch launch) {
  vector<unsigned long> values;
  for (const int* size = launch.kernel->sizes; *size; ++size) {
    memcpy(&values.emplace_back(), launch.arguments[size - launch.kernel->sizes], *size);
  }
  return [=]() mutable {
    vector<void*> pointers;
    for (auto& value : values) pointers.push_back(&value);
    running = launch.kernel, running_arguments = pointers.data();
    for (group_now = launch.grid[0]; group_now-- && !fault;) {
      if (running->new_group) running->new_group(), run_group(launch.block[0]);
      else for (thread_now = 0; thread_now < launch.block[0]; ++thread_now) running->run(pointers.data());
    }
  };
}

static bool is_valid(Launch x) {
  return x.grid[0] && x.block[0] && x.block[0] <= 1024 && x.grid[1] * x.grid[2] * x.block[1] * x.block[2] == 1;
}

static bool is_allocated(char* start, size_t size) {
  auto next = blocks.upper_bound(start);
  return next != blocks.begin() && (--next, start + size <= next->first + next->second);
}

static int finish(Stream* stream, const Event* until = nullptr) {
  for (; !stream->empty() && (!until || until->pending); stream->pop_front()) {
    if (!fault) stream->front()(), now += 0.01;
  }
  return fault;
}

static int allocate(char** start, size_t size) {
  blocks[*start = (char*)aligned_alloc(256, size)] = size;
  memset(*start, 0xFF, min(size, size_t(1) << 20));
  return ++alive, OK;
}

static int add(size_t* node, Graph* graph, size_t* after, size_t count, Work work) {
  graph->push_back({work, vector<size_t>(after, after + count)});
  return *node = graph->size(), OK;
}

#define ALONE lock_guard<recursive_mutex> held(lock_)
#define CALL ALONE; if (!pushed) return NO_CONTEXT; if (fault) return fault

extern "C" {
int objects_alive() { return alive; }
int cuGetProcAddress_v2(const char* name, void** found, int, unsigned long, int*) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return *found = dlsym(self, name), OK;
}
int cuInit(unsigned) { return OK; }
int cuDriverGetVersion(int* version) { return *version = 13000, OK; }
int cuDeviceGetCount(int* count) { return *count = 1, OK; }
int cuDeviceGet(int* card, int number) { return *card = number, OK; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "simulated"), OK; }
int cuDeviceGetUuid(char* identity, int) { return memset(identity, 7, 16), OK; }
int cuDeviceTotalMem(size_t* size, int) { return *size = 1 << 30, OK; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  map<int, int> known{{1, 1024}, {5, 2147483647}, {8, 49152}, {16, 4}, {18, 0}, {75, 9}, {76, 0}, {91, 1}, {97, 232448}};
  return known.count(attribute) ? *value = known[attribute], OK : INVALID_VALUE;
}
int cuDevicePrimaryCtxRetain(int** found, int) { return *found = &context, OK; }
int cuCtxPushCurrent(int* given) { return given == &context ? ++pushed, OK : NO_CONTEXT; }
int cuCtxPopCurrent(int**) { return pushed ? --pushed, OK : NO_CONTEXT; }
int cuCtxGetCurrent(int** found) { return *found = pushed ? &context : nullptr, OK; }
int cuCtxSynchronize() { CALL; for (auto stream : streams) finish(stream); return fault; }

int cuMemGetInfo(size_t* free, size_t* total) { CALL; return *free = *total = 1 << 30, OK; }
int cuMemAlloc(char** start, size_t size) { CALL; return allocate(start, size); }
int cuMemHostAlloc(char** start, size_t size, unsigned) { CALL; return allocate(start, size); }
int cuMemHostRegister(char* start, size_t size, unsigned) { CALL; return blocks[start] = size, ++alive, OK; }
int cuMemHostUnregister(char* start) { CALL; return blocks.erase(start) ? --alive, OK : INVALID_VALUE; }
int cuMemFree(char* start) { int status = cuMemHostUnregister(start); if (!status) free(start); return status; }
int cuMemFreeHost(char* start) { return cuMemFree(start); }

int cuModuleLoadData(Kernel** module, const char* path) {
  CALL;
  void* library = dlopen(path, RTLD_NOW);
  if (!library) return fprintf(stderr, "%s\n", dlerror()), BAD_IMAGE;
  return *module = (Kernel*)dlsym(library, "kernel"), OK;
}
int cuModuleGetFunction(Kernel** found, Kernel* module, const char* name) {
  CALL; return strcmp(name, "run") ? INVALID_VALUE : (*found = module, OK);
}
int cuFuncGetAttribute(int* value, int, Kernel*) { CALL; return *value = 0, OK; }
int cuModuleUnload(Kernel*) { CALL; return OK; }

int cuStreamCreate(Stream** stream, unsigned) { CALL; return streams.push_back(*stream = new Stream), OK; }
int cuStreamSynchronize(Stream* stream) { CALL; return finish(stream); }
int cuEventCreate(Event** event, unsigned) { CALL; return *event = new Event{}, OK; }
int cuEventDestroy(Event* event) { CALL; return delete event, OK; }
int cuEventRecord(Event* event, Stream* stream) {
  CALL; return event->stream = stream, ++event->pending, stream->push_back([=] { --event->pending; }), OK;
}
int cuEventQuery(Event* event) { CALL; return event->pending ? NOT_READY : OK; }
int cuEventSynchronize(Event* event) { CALL; return finish(event->stream, event); }
int cuEventElapsedTime(float* time, Event* start, Event* end) { CALL; return *time = end->time - start->time, OK; }
int cuMemcpyAsync(char* to, char* from, size_t size, Stream* stream) {
  CALL;
  if (size && !is_allocated(to, size) && !is_allocated(from, size)) return INVALID_VALUE;
  return stream->push_back([=] { memcpy(to, from, size); }), OK;
}
int cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,
                   unsigned shared, Stream* stream, void** arguments, void**) {
  CALL;
  Launch launch{kernel, {x, y, z}, {a, b, c}, shared, arguments};
  return is_valid(launch) ? stream->push_back(launching(launch)), OK : INVALID_VALUE;
}

int cuGraphCreate(Graph** graph, unsigned) { CALL; return *graph = new Graph, ++alive, OK; }
int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, unsigned long) { CALL; return *copy = new Graph(*graph), ++alive, OK; }
int cuGraphDestroy(Graph* graph) { CALL; return delete graph, --alive, OK; }
int cuGraphExecDestroy(Graph* graph) { return cuGraphDestroy(graph); }
int cuGraphAddEmptyNode(size_t* node, Graph* graph, size_t* after, size_t count) {
  CALL; return add(node, graph, after, count, [] {});
}
int cuGraphAddEventRecordNode(size_t* node, Graph* graph, size_t* after, size_t count, Event* event) {
  CALL; return add(node, graph, after, count, [=] { event->time = now; });
}
int cuGraphAddKernelNode(size_t* node, Graph* graph, size_t* after, size_t count, Launch* launch) {
  CALL; return is_valid(*launch) ? add(node, graph, after, count, launching(*launch)) : INVALID_VALUE;
}
int cuGraphAddMemcpyNode(size_t* node, Graph* graph, size_t* after, size_t count, Box* box, int*) {
  CALL;
  auto start = [](End end) { return end.kind == 1 ? end.host : end.device; };
  char *from = start(box->from), *to = start(box->to);
  size_t size = box->width * box->height * box->depth;
  if (!size || !is_allocated(from, size) || !is_allocated(to, size)) return INVALID_VALUE;
  return add(node, graph, after, count, [=] { memcpy(to, from, size); });
}
int cuGraphLaunch(Graph* graph, Stream* stream) {
  CALL;
  vector<size_t> waiting(graph->size()), ready;
  vector<vector<size_t>> next(graph->size());
  for (size_t i = 0; i < graph->size(); ++i) {
    for (size_t earlier : (*graph)[i].after) next[earlier - 1].push_back(i);
    if (!(waiting[i] = (*graph)[i].after.size())) ready.push_back(i);
  }
  while (!ready.empty()) {
    size_t i = ready.back();
    ready.pop_back(), stream->push_back((*graph)[i].work);
    for (size_t later : next[i]) if (!--waiting[later]) ready.push_back(later);
  }
  return OK;
}
}
