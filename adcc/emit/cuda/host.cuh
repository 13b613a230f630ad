// What exported functions need on the host. Addresses are words. After a CUDA error nothing is sent until `wait`.
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdlib.h>

#include <initializer_list>

namespace {
typedef std::initializer_list<u64> Words;

struct Site { const char* text; u64 values; };
struct Room { u64 address, bytes; };
struct Product { f32 *result, a, b, c; };

__global__ void multiply_add(const Product p) { *p.result = p.a * p.b + p.c; }

template <class T> u64 word(T value) { return bit_cast<Bits<T>>(value); }
inline u64 member(const void* fields, int number) { return u64(((void* const*)fields)[number]); }
inline u64 excess(u64 a, u64 b) { return a > b ? a - b : 0; }

struct Host {
  cudaStream_t stream;
  const Site* sites;
  const char* error;
  bool has_failed, is_unusable;
  u64 turn;
  Room reports, temporaries, arena, cells, saves;

  void note(cudaError_t outcome) {
    if (outcome != cudaSuccess && !has_failed) has_failed = true, error = cudaGetErrorString(outcome);
  }

  // Only growing waits for the device.
  u64 reserve(Room& room, u64 bytes) {
    if (bytes > room.bytes && !has_failed) {
      void* address = nullptr;
      if (room.address) note(cudaStreamSynchronize(stream)), note(cudaFree((void*)room.address));
      note(cudaMalloc(&address, bytes));
      room = {u64(address), address ? bytes : 0};
    }
    return room.address;
  }

  void clear(u64 address, u64 bytes) {
    if (bytes && !has_failed) note(cudaMemsetAsync((void*)address, 0, bytes, stream));
  }

  void copy(u64 to, u64 from, u64 bytes) {
    if (bytes && !has_failed) note(cudaMemcpyAsync((void*)to, (const void*)from, bytes, cudaMemcpyDefault, stream));
  }

  template <class Args> void send(void (*function)(Args), u64 blocks, unsigned threads, Args args) {
    void* pointer = &args;
    if (!has_failed) note(cudaLaunchKernel(function, dim3(unsigned(blocks)), dim3(threads), &pointer, 0, stream));
  }

  // Each axis has its extent, and its strides to and from.
  void move(u64 to, u64 from, u64 filling, i64 item, std::initializer_list<Axis> axes) {
    Move args = {(char*)to, (const char*)from, filling, item, 1, COPY, 0, {}};
    for (const Axis& axis : axes) args.count *= axis.extent, args.axes[args.rank++] = axis;
    send(adcc_move, minimum<i64>((args.count + 255) / 256, 1 << 16), 256, args);
  }

  void empty_arena() {
    if (!arena.address && !has_failed) {
      size_t free = 0, total = 0;
      note(cudaMemGetInfo(&free, &total));
      reserve(arena, sizeof(u64) + minimum<u64>(free / 4, 8ull << 30));
    }
    clear(arena.address, sizeof(u64));
  }

  template <class Args> void launch(void (*function)(Args), u64 blocks, unsigned threads, Args& args, u64 first_site) {
    args.launch = {(Reports*)reports.address, turn, first_site, (Arena*)arena.address, excess(arena.bytes, sizeof(u64))};
    send(function, blocks, threads, args);
    turn ^= !has_failed;
  }

  void read(void* to, u64 from, u64 bytes) {
    copy(u64(to), from, bytes);
    note(cudaStreamSynchronize(stream));
  }

  void open(cudaStream_t given, const Site* known) {
    stream = given, sites = known;
    clear(reserve(reports, sizeof(Reports)), header_bytes);
    f32 error_of_product = 0;
    send(multiply_add, 1, 1, Product{(f32*)reserve(cells, 256), 1 + 0x1p-12f, 1 + 0x1p-12f, -1 - 0x1p-11f});
    read(&error_of_product, cells.address, sizeof(f32));
    if (error_of_product) has_failed = true, error = "an adjoint could take other branches: compile with --fmad=false";
    is_unusable = has_failed;
  }

  int32_t wait() {
    u64 header[header_bytes / sizeof(u64)] = {};
    read(header, reports.address, header_bytes);
    if (const u64 used = minimum<u64>(header[3], sizeof(Reports::failures) / sizeof(u64))) find_first_failure(used);
    const bool had_failed = has_failed;
    has_failed = is_unusable;
    if (had_failed) clear(reports.address, header_bytes);
    return had_failed;
  }

  void find_first_failure(u64 used) {
    u64* log = (u64*)calloc(used, sizeof(u64));
    if (log) read(log, reports.address + header_bytes, used * sizeof(u64));
    if (!has_failed) error = "a kernel failed";
    i64 first = INT64_MAX;
    for (u64 at = 0; log && !has_failed && at + 1 < used && ~log[at]; at += 2 + sites[log[at]].values)
      if (i64(log[at + 1]) < first) first = log[at + 1], error = sites[log[at]].text;
    has_failed = true;
    free(log);
  }

  void close() {
    cudaStreamSynchronize(stream);
    for (const Room& room : {reports, temporaries, arena, cells, saves}) cudaFree((void*)room.address);
  }

  static constexpr u64 header_bytes = sizeof(Reports) - sizeof(Reports::failures) - sizeof(Reports::notes);
};
}  // namespace
