// What CUDA gives to device code, for g++. grid.cpp has the other half.
#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define memcpy __builtin_memcpy

struct HostDim { unsigned x; };
extern "C" {
HostDim host_thread(), host_block(), host_block_size(), host_grid_size();
void host_barrier(int line);
unsigned long long host_shuffle_down(unsigned mask, unsigned long long value, int distance);
unsigned __activemask();
unsigned __match_all_sync(unsigned mask, unsigned long long value, int* agree);
int __reduce_add_sync(unsigned mask, int value);
void host_before_atomic(void* address, int size);

#define HOST_UNARY(name) double name(double) noexcept; float name##f(float) noexcept;
#define HOST_BINARY(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
HOST_UNARY(exp) HOST_UNARY(log) HOST_UNARY(sin) HOST_UNARY(cos) HOST_UNARY(tan) HOST_UNARY(tanh) HOST_UNARY(asin)
HOST_UNARY(acos) HOST_UNARY(sqrt) HOST_UNARY(floor) HOST_UNARY(ceil) HOST_UNARY(round) HOST_UNARY(fabs)
HOST_BINARY(atan2) HOST_BINARY(pow) HOST_BINARY(fmod) HOST_BINARY(fmin) HOST_BINARY(fmax)
double ldexp(double, int) noexcept;
double frexp(double, int*) noexcept;
unsigned short host_half_bits(float);
float host_half_value(unsigned short);
}

#define threadIdx host_thread()
#define blockIdx host_block()
#define blockDim host_block_size()
#define gridDim host_grid_size()
#define __syncthreads() host_barrier(__LINE__)
#define half_bits host_half_bits
#define half_value host_half_value

template <class T> T __shfl_down_sync(unsigned mask, T value, int by) { return T(host_shuffle_down(mask, value, by)); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

// Another thread may run just before an atomic, but never inside one.
#define HOST_ATOMIC(name, result, ...)                                                      \
  template <class T> __attribute__((no_sanitize("thread"))) T name(T* at, ##__VA_ARGS__, T b) { \
    host_before_atomic(at, sizeof(T));                                                      \
    const T a = *at;                                                                        \
    *at = result;                                                                           \
    return a;                                                                               \
  }
HOST_ATOMIC(atomicAdd, a + b) HOST_ATOMIC(atomicExch, b) HOST_ATOMIC(atomicCAS, a == expected ? b : a, T expected)
HOST_ATOMIC(atomicMin, a < b ? a : b) HOST_ATOMIC(atomicMax, a > b ? a : b)
HOST_ATOMIC(atomicAnd, a & b) HOST_ATOMIC(atomicOr, a | b) HOST_ATOMIC(atomicXor, a ^ b)
