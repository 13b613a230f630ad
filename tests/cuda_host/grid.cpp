// Runs a grid on one CPU thread: blocks in turn, and a block's threads as fibers that meet at barriers and shuffles.
// Device code is compiled with -fsanitize=thread but linked to the hooks below, which see its every access.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <numeric>
#include <random>
#include <unordered_map>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace {
using u64 = unsigned long long;
constexpr size_t STACK = 256 << 10, MOST_THREADS = 1024, WARP = 32, WARPS = MOST_THREADS / WARP;
constexpr int64_t NOBODY = -1, SEVERAL = -2;

struct Fiber { ucontext_t context; };
struct Thread {
  Fiber* fiber = nullptr;
  u64 offered[2] = {}, vote = 0;
  int shuffles = 0;
  unsigned active = 0;
  void* asked_at = nullptr;  // for the active mask
};
struct Users { int64_t reader = NOBODY, writer = NOBODY; };

char *memory, *stacks;
size_t memory_size, memory_used;
std::map<char*, size_t> allocations;
std::unordered_map<char*, Users> users;

void (*kernel)(const void*);
const void* arguments;
char *module_start, *module_end;
unsigned blocks, block, thread;
bool preempts, shares_memory;
std::mt19937_64 generator;
const char* fault;

ucontext_t scheduler;
Fiber fibers[MOST_THREADS];
size_t fibers_made;
std::vector<Fiber*> idle;
std::vector<Thread> threads;
std::deque<unsigned> ready;
std::vector<unsigned> at_barrier, at_shuffle[WARPS], at_vote[WARPS], converging;
int barrier_line;
size_t finished;

void suspend() { swapcontext(&threads[thread].fiber->context, &scheduler); }
void stop(const char* why) { fault = why, suspend(); }

// A fiber goes straight on to the next thread that has not started, so that plain kernels need no switches.
void serve() {
  for (;;) {
    Fiber* self = threads[thread].fiber;
    kernel(arguments);
    ++finished;
    if (!ready.empty() && !threads[ready.front()].fiber) {
      thread = ready.front(), ready.pop_front();
      threads[thread].fiber = self;
    } else {
      idle.push_back(self);
      suspend();
    }
  }
}

Fiber* take_fiber() {
  if (idle.empty()) {
    ucontext_t& context = fibers[fibers_made].context;
    getcontext(&context);
    context.uc_stack = {stacks + STACK * fibers_made, 0, STACK};
    makecontext(&context, serve, 0);
    return &fibers[fibers_made++];
  }
  Fiber* fiber = idle.back();
  return idle.pop_back(), fiber;
}

// Order 0 counts up, 1 counts down, and any other is a seed.
template <class List> void arrange(List& list, u64 order) {
  std::sort(list.begin(), list.end());
  if (order == 1) std::reverse(list.begin(), list.end());
  if (order > 1) std::shuffle(list.begin(), list.end(), generator);
}

u64 order;
void wait_with(std::vector<unsigned>& group, size_t size) {
  group.push_back(thread);
  if (group.size() == size) {
    arrange(group, order);
    ready.insert(ready.begin(), group.begin(), group.end());  // first, so that a warp runs ahead of the others
    group.clear();
  }
  suspend();
}

// When nothing else can run, the lanes that asked for the active mask at one instruction go on together.
bool converge() {
  unsigned masks[WARPS] = {};
  std::vector<unsigned> elsewhere;
  for (unsigned waiting : converging)
    if (threads[waiting].asked_at == threads[converging[0]].asked_at)
      masks[waiting / WARP] |= 1u << waiting % WARP, ready.push_back(waiting);
    else
      elsewhere.push_back(waiting);
  for (unsigned going : ready) threads[going].active = masks[going / WARP];
  converging = elsewhere;
  return !ready.empty();
}

// Combines the values of the lanes in the mask.
template <class Combine> u64 vote(unsigned mask, u64 value, u64 outcome, Combine combine) {
  if (mask != threads[thread].active) stop("a vote names lanes that are not active");
  threads[thread].vote = value;
  wait_with(at_vote[thread / WARP], __builtin_popcount(mask));
  for (unsigned lane = 0; lane < WARP; ++lane)
    if (mask >> lane & 1) outcome = combine(outcome, threads[thread / WARP * WARP + lane].vote);
  wait_with(at_vote[thread / WARP], __builtin_popcount(mask));
  return outcome;
}

void run_block(unsigned size) {
  threads.assign(size, Thread());
  ready.resize(size), finished = 0;
  std::iota(ready.begin(), ready.end(), 0);
  arrange(ready, order);
  while (!fault && (!ready.empty() || converge())) {
    thread = ready.front(), ready.pop_front();
    if (!threads[thread].fiber) threads[thread].fiber = take_fiber();
    swapcontext(&scheduler, &threads[thread].fiber->context);
  }
  if (!fault && finished < size) fault = "some threads wait at a barrier or shuffle that others never reach";
}

bool is_on_host(char* address) { return address < memory || address >= memory + memory_size; }

bool is_allocated(char* address, size_t size) {
  if (is_on_host(address)) return shares_memory;
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + size <= std::prev(after)->first + std::prev(after)->second;
}

enum Access { READ, WRITE, ATOMIC, VOLATILE };

// Two plain stores may meet, since kernels do store one value from many threads.
void touch(void* pointer, size_t size, Access access) {
  char* address = static_cast<char*>(pointer);
  if (!kernel) return;  // exported code has its launchers beside its kernels
  if (address >= stacks && address < stacks + STACK * MOST_THREADS) return;
  if (address >= module_start && address < module_end) return;
  if (is_on_host(address) && !shares_memory) return stop("device code touched the host's memory");
  // A narrow element's atomics work on the whole word around it.
  if (!is_allocated(address, access >= ATOMIC ? 1 : size)) return stop("device code touched unallocated memory");
  if (access == VOLATILE) return;
  const int64_t self = int64_t(block) * MOST_THREADS + thread;
  Users& seen = users[address];
  const auto is_other = [&](int64_t user) { return user != NOBODY && user != self; };
  const bool races = access == READ ? is_other(seen.writer) : is_other(seen.reader);
  if (races) return stop("two threads race: one reads an element that the other writes");
  int64_t& user = access == READ ? seen.reader : seen.writer;
  user = is_other(user) ? SEVERAL : self;
}
}  // namespace

extern "C" {
struct HostDim { unsigned x; };
HostDim host_thread() { return {thread}; }
HostDim host_block() { return {block}; }
HostDim host_block_size() { return {unsigned(threads.size())}; }
HostDim host_grid_size() { return {blocks}; }

void host_barrier(int line) {
  if (!at_barrier.empty() && line != barrier_line) stop("threads wait at different barriers");
  barrier_line = line;
  if (blocks == 1 && at_barrier.size() + 1 == threads.size()) users.clear();  // it orders all that came before
  wait_with(at_barrier, threads.size());
}

u64 host_shuffle_down(unsigned mask, u64 value, int distance) {
  if (mask != 0xffffffffu || threads.size() % WARP) stop("a shuffle needs a whole warp");
  const int turn = threads[thread].shuffles++ % 2;
  threads[thread].offered[turn] = value;
  wait_with(at_shuffle[thread / WARP], WARP);
  return thread % WARP + distance < WARP ? threads[thread + distance].offered[turn] : value;
}

unsigned __activemask() {
  threads[thread].asked_at = __builtin_return_address(0);
  converging.push_back(thread);
  suspend();
  return threads[thread].active;
}

unsigned __match_all_sync(unsigned mask, u64 value, int* agree) {
  *agree = vote(mask, value, true, [=](u64 so_far, u64 other) { return so_far && other == value; });
  return *agree ? mask : 0;
}

int __reduce_add_sync(unsigned mask, int value) { return int(vote(mask, value, 0, std::plus<u64>())); }

void host_before_atomic(void* address, int size) {
  touch(address, size, ATOMIC);
  if (preempts && generator() % 4 == 0) {
    ready.insert(ready.begin() + generator() % (ready.size() + 1), thread);
    suspend();
  }
}

unsigned short host_half_bits(float x) {
  const unsigned short sign = std::signbit(x) ? 0x8000 : 0;
  if (!(std::fabs(x) < 65520)) return sign | (std::isnan(x) ? 0x7e00 : 0x7c00);
  const int exponent = x ? std::max(std::ilogb(x), -14) : -14;
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
}

float host_half_value(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float finite = std::ldexp(float(fraction | (exponent ? 1024 : 0)), std::max(exponent, 1) - 25);
  return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NAN : INFINITY);
}

#ifndef __SANITIZE_ADDRESS__
#define HOOKS(size)                                                    \
  void __tsan_read##size(void* at) { touch(at, size, READ); }          \
  void __tsan_write##size(void* at) { touch(at, size, WRITE); }        \
  void __tsan_volatile_read##size(void* at) { touch(at, size, VOLATILE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* at, size_t size) { touch(at, size, READ); }
void __tsan_write_range(void* at, size_t size) { touch(at, size, WRITE); }
void __tsan_init() {}
#endif

char* host_start(size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  stacks = static_cast<char*>(mmap(nullptr, STACK * MOST_THREADS, PROT_READ | PROT_WRITE, flags, -1, 0));
  return memory = static_cast<char*>(mmap(nullptr, memory_size = size, PROT_NONE, flags, -1, 0));
}

// Between launches and copies, any access to device memory is a segmentation fault.
void host_open_memory(size_t used, bool is_open) {
  ASAN_POISON_MEMORY_REGION(memory + memory_used, used - memory_used);
  mprotect(memory, memory_used = used, is_open || shares_memory ? PROT_READ | PROT_WRITE : PROT_NONE);
}

void host_share_memory(bool shares) { shares_memory = shares; }

void host_allocate(char* address, size_t size) {
  allocations[address] = size;
  ASAN_UNPOISON_MEMORY_REGION(address, (size + 3) / 4 * 4);
  memset(address, 0xfb, std::min<size_t>(size, 1 << 20));  // new memory holds rubbish
}

void host_free(char* address) {
  ASAN_POISON_MEMORY_REGION(address, (allocations[address] + 7) / 8 * 8);
  allocations.erase(address);
}

bool host_is_allocated(char* address, size_t size) { return is_allocated(address, size); }

// How many elements the latest launch touched.
size_t host_touched() { return users.size(); }

// Returns what went wrong, if anything.
const char* host_launch(void (*entry)(const void*), char* start, char* end, const void* given, unsigned grid,
                        unsigned size, u64 wanted_order) {
  kernel = entry, module_start = start, module_end = end, blocks = grid, order = wanted_order;
  arguments = given, preempts = order > 1, fault = nullptr;
  generator.seed(order);
  if (!users.empty()) decltype(users)().swap(users);
  std::vector<unsigned> sequence(grid);
  std::iota(sequence.begin(), sequence.end(), 0);
  arrange(sequence, order);
  for (size_t k = 0; k < grid && !fault; ++k) block = sequence[k], run_block(size);
  if (fault) {
    fibers_made = 0, idle.clear(), at_barrier.clear(), converging.clear();
    for (auto& group : at_vote) group.clear();
    for (auto& group : at_shuffle) group.clear();
  }
  kernel = nullptr;
  return fault;
}
}
