// See cuda_runtime.h. Only a stream's own work runs when it is waited for. A fault ends the program.
#include "cuda_runtime.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

extern "C" {
extern char __ehdr_start[], _end[];
char* host_start(size_t size);
void host_open_memory(size_t used, bool is_open);
void host_allocate(char* address, size_t size);
void host_free(char* address);
bool host_is_allocated(char* address, size_t size);
const char* host_launch(void (*entry)(const void*), char* start, char* end, const void* given, unsigned grid,
                        unsigned size, unsigned long long order);
}

namespace {
constexpr size_t CAPACITY = 4ull << 30, PAGE = 1 << 16;
char* const memory = host_start(CAPACITY);
size_t used = PAGE;
std::map<cudaStream_t, std::vector<std::function<void()>>> queues;

void require(bool holds, const char* fault) {
  if (!holds) fprintf(stderr, "device fault: %s\n", fault), exit(70);
}

bool is_on_device(const void* address, size_t size) {
  if (address < memory || address >= memory + CAPACITY) return false;
  require(host_is_allocated((char*)address, size), "a copy reaches unallocated memory");
  return true;
}
}  // namespace

extern "C" {
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (size > CAPACITY - used - 2 * PAGE) return cudaErrorMemoryAllocation;
  char* start = memory + used;
  used += (size / PAGE + 2) * PAGE;
  host_open_memory(used, true), host_allocate(start, size), host_open_memory(used, false);
  return *address = start, cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  if (address) host_free((char*)address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = 256 << 20, *total = CAPACITY, cudaSuccess; }

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = cudaStream_t(new char), cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  host_open_memory(used, true);
  for (auto& work : queues[stream]) work();
  queues.erase(stream);
  return host_open_memory(used, false), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  if (!is_on_device(address, size)) return cudaErrorInvalidValue;
  return queues[stream].push_back([=] { memset(address, value, size); }), cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  is_on_device(to, size);
  if (is_on_device(from, size)) return queues[stream].push_back([=] { memcpy(to, from, size); }), cudaSuccess;
  const std::string staged((const char*)from, size);
  return queues[stream].push_back([=] { memcpy(to, staged.data(), size); }), cudaSuccess;
}

cudaError_t cudaMemset(void* address, int value, size_t size) {
  const cudaError_t outcome = cudaMemsetAsync(address, value, size, nullptr);
  return cudaStreamSynchronize(nullptr), outcome;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr), cudaStreamSynchronize(nullptr);
}

cudaError_t host_queue(void (*entry)(const void*), const void* call, size_t size, unsigned blocks, unsigned threads,
                       cudaStream_t stream) {
  if (!blocks || blocks >> 31 || !threads || threads > 1024) return cudaErrorInvalidValue;
  const std::string bytes((const char*)call, size);
  queues[stream].push_back([=] {
    const char* fault = host_launch(entry, __ehdr_start, _end, bytes.data(), blocks, threads, 2);
    require(!fault, fault);
  });
  return cudaSuccess;
}
}
