// The part of CUDA's runtime that exported code uses, on grid.cpp. As on a GPU, work waits until the host does.
#pragma once
#include <stddef.h>

typedef struct CUstream_st* cudaStream_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyDefault = 4 };
struct dim3 {
  unsigned x;
  dim3(unsigned size) : x(size) {}
};

extern "C" {
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaMalloc(void** address, size_t size);
cudaError_t cudaFree(void* address);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream);
cudaError_t cudaMemset(void* address, int value, size_t size);
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind);
cudaError_t cudaStreamCreate(cudaStream_t* stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t host_queue(void (*entry)(const void*), const void* call, size_t size, unsigned blocks, unsigned threads,
                       cudaStream_t stream);
}

template <class Args> struct HostCall {
  void (*kernel)(Args);
  Args args;
  __attribute__((no_sanitize("thread"))) static void run(const void* bytes) {
    HostCall call;
    __builtin_memcpy(&call, bytes, sizeof call);
    call.kernel(call.args);
  }
};

template <class Args>
cudaError_t cudaLaunchKernel(void (*kernel)(Args), dim3 grid, dim3 block, void** args, size_t, cudaStream_t stream) {
  const HostCall<Args> call = {kernel, *static_cast<Args*>(*args)};
  return host_queue(HostCall<Args>::run, &call, sizeof call, grid.x, block.x, stream);
}
