// Support code. It needs no header. Compile with --fmad=false: an adjoint must recompute exactly what the forward
// launch computed, or it could take another branch.
#ifndef ADCC_PRELUDE
#define ADCC_PRELUDE
#define ADCC_INLINE __device__ __forceinline__
#define ADCC_PURE __host__ ADCC_INLINE  // launchers size their grids with these

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

namespace adcc {

// ---- Numbers

#ifdef __CUDACC__
ADCC_INLINE u16 half_bits(f32 x) { u16 bits; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); return bits; }
ADCC_INLINE f32 half_value(u16 bits) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
#endif

// Arithmetic on it is done in f32, and rounded after each operation.
struct f16 {
  u16 bits;
  f16() = default;
  ADCC_INLINE explicit f16(f32 x) : bits(half_bits(x)) {}
  ADCC_INLINE operator f32() const { return half_value(bits); }
};

template <int bytes> struct Word;
template <> struct Word<1> { typedef u8 Exact; typedef u32 Wide; };
template <> struct Word<2> { typedef u16 Exact; typedef u32 Wide; };
template <> struct Word<4> { typedef u32 Exact; typedef u32 Wide; };
template <> struct Word<8> { typedef u64 Exact; typedef u64 Wide; };
template <class T> using Bits = typename Word<sizeof(T)>::Exact;
template <class T> using Wide = typename Word<sizeof(T)>::Wide;

template <class To, class From> ADCC_PURE To bit_cast(From x) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To y;
  memcpy(&y, &x, sizeof y);
  return y;
}

ADCC_PURE f32 infinity() { return bit_cast<f32>(0x7f800000u); }
ADCC_PURE f32 not_a_number() { return bit_cast<f32>(0x7fc00000u); }

// Integers wrap, which signed ones in C++ do not promise.
template <class T> ADCC_PURE T add(T a, T b) { return T(Wide<T>(a) + Wide<T>(b)); }
template <class T> ADCC_PURE T sub(T a, T b) { return T(Wide<T>(a) - Wide<T>(b)); }
template <class T> ADCC_PURE T mul(T a, T b) { return T(Wide<T>(a) * Wide<T>(b)); }
template <class T> ADCC_PURE T neg(T a) { return sub(T(0), a); }
template <class T> ADCC_PURE bool is_negative(T a) { return T(-1) < T(1) && i64(a) < 0; }
template <class T> ADCC_PURE T magnitude(T a) { return is_negative(a) ? neg(a) : a; }
template <class T> ADCC_PURE T shl(T a, T n) { return T(Wide<T>(a) << (n & (8 * sizeof(T) - 1))); }
template <class T> ADCC_PURE T shr(T a, T n) { return T(a >> (n & (8 * sizeof(T) - 1))); }
#ifdef __CUDA_ARCH__
template <class T> ADCC_PURE T popcount(T a) { return T(__popcll(Bits<T>(a))); }
template <class T> ADCC_PURE T clz(T a) { return T(__clzll(i64(Bits<T>(a))) - 64 + 8 * int(sizeof(T))); }
#else
template <class T> ADCC_PURE T popcount(T a) {
  int count = 0;
  for (u64 rest = Bits<T>(a); rest; rest >>= 1) count += rest & 1;
  return T(count);
}
template <class T> ADCC_PURE T clz(T a) {
  int count = 8 * sizeof(T);
  for (u64 rest = Bits<T>(a); rest; rest >>= 1) --count;
  return T(count);
}
#endif
template <class T> ADCC_PURE T minimum(T a, T b) { return a < b ? a : b; }
template <class T> ADCC_PURE T maximum(T a, T b) { return a > b ? a : b; }

// A check reports a zero divisor; these only have to survive it.
template <class T> ADCC_PURE T truncdiv(T a, T b) {
  return b == T(0) ? a : is_negative(b) && b == T(-1) ? neg(a) : T(a / b);
}
template <class T> ADCC_PURE T rem(T a, T b) { return sub(a, mul(truncdiv(a, b), b)); }
template <class T> ADCC_PURE bool rounded_up(T a, T b) { return rem(a, b) != T(0) && is_negative(T(rem(a, b) ^ b)); }
template <class T> ADCC_PURE T floordiv(T a, T b) { return sub(truncdiv(a, b), T(rounded_up(a, b))); }
template <class T> ADCC_PURE T mod(T a, T b) { return add(rem(a, b), rounded_up(a, b) ? b : T(0)); }

ADCC_PURE u64 hash(u64 x) {  // the SplitMix64 finaliser
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ x >> 27) * 0x94D049BB133111EBull;
  return x ^ x >> 31;
}

// A float that does not fit becomes the least integer, as on the CPU, so that a NaN index fails its check.
template <class T, class F> ADCC_PURE T to_integer(F x) {
  if (T(-1) < T(1) && sizeof(T) <= 4) return T(x >= F(-0x1p31) && x < F(0x1p31) ? i32(x) : i32(0x80000000u));
  if (T(-1) > T(1) && sizeof(T) == 8 && x > F(0) && x < F(0x1p64)) return T(u64(x));
  return T(x >= F(-0x1p63) && x < F(0x1p63) ? i64(x) : i64(0x8000000000000000ull));
}

#define ADCC_FLOAT_OPERATIONS(WHERE, T, least, greatest)                                        \
  WHERE T add(T a, T b) { return T(a + b); }                                                    \
  WHERE T mul(T a, T b) { return T(a * b); }                                                    \
  WHERE T minimum(T a, T b) { return T(least(a, b)); }                                          \
  WHERE T maximum(T a, T b) { return T(greatest(a, b)); }                                       \
  /* A product in which a zero `a` always wins, so that a zero derivative never becomes NaN. */ \
  WHERE T scale(T a, T b) { return a != 0.0f ? T(a * b) : T(0.0f); }                            \
  WHERE T unscale(T a, T b) { return a != 0.0f ? T(a / b) : T(0.0f); }
ADCC_FLOAT_OPERATIONS(ADCC_INLINE, f16, fminf, fmaxf)
ADCC_FLOAT_OPERATIONS(ADCC_PURE, f32, fminf, fmaxf)
ADCC_FLOAT_OPERATIONS(ADCC_PURE, f64, fmin, fmax)

// a * b / c^2, which overflows or underflows only if its result does. A zero `a` wins.
template <class T> __host__ __device__ __noinline__ T wide_ratio(T a, T b, T c) {
  int of_x = 0, of_y = 0, of_z = 0;
  const f64 x = frexp(f64(a), &of_x), y = frexp(f64(b), &of_y), z = frexp(f64(c), &of_z), fraction = x * y / (z * z);
  return T(fraction - fraction == 0 ? ldexp(fraction, of_x + of_y - 2 * of_z) : fraction);
}
template <class T> ADCC_PURE T ratio(T a, T b, T c) {
  const T inverse = 1 / c, factor = b * inverse * inverse, size = factor < 0 ? -factor : factor;
  const bool is_usual = size > T(sizeof(T) == 8 ? 0x1p-970 : 0x1p-103) && size < T(infinity());
  return a == 0 ? T(0) : is_usual || b == 0 ? a * factor : wide_ratio(a, b, c);
}
ADCC_INLINE f16 ratio(f16 a, f16 b, f16 c) { return f16(ratio(f32(a), f32(b), f32(c))); }

// ---- Arguments, and reports for the host to read when it next waits

template <class T> struct Channels { T *value, *grad, *dual, *grad_dual; };

// Records of a site's number, an iteration and the site's values.
template <u64 capacity> struct Log { u64 slots[capacity]; };
struct Reports {
  u64 cancelled[2], first_failure, failures_used, notes_used;
  Log<1 << 16> failures;
  Log<1 << 20> notes;
};

// Memory for stacks that grow.
struct Arena { u64 used, bytes[1]; };

struct Launch { Reports* reports; u64 turn, first_site; Arena* arena; u64 arena_bytes; };

// After an error, later launches do nothing. Launches take turns 0 and 1, and each reads a word that only its
// neighbours write. So the load is an ordinary one, which a cache serves, and all threads agree on the answer.
ADCC_INLINE void cancel_next(const Launch& launch) { launch.reports->cancelled[1 - launch.turn] = 1; }
ADCC_INLINE bool is_cancelled(const Launch& launch) {
  if (!launch.reports->cancelled[launch.turn]) return false;
  cancel_next(launch);
  return true;
}

template <u64 capacity, class... T> ADCC_INLINE void append(Log<capacity>& log, u64& used, T... values) {
  const u64 slots[] = {u64(bit_cast<Bits<T>>(values))...}, start = atomicAdd(&used, u64(sizeof...(T)));
  if (start + sizeof...(T) <= capacity)
    for (u64 k = 0; k < sizeof...(T); ++k) log.slots[start + k] = slots[k];
  else if (start < capacity)
    log.slots[start] = ~0ull;
}

// The host shows the failure of the first iteration, so later ones need no record.
template <class... T> __device__ __noinline__ void fail(Launch launch, u32 site, i64 iteration, T... values) {
  Reports& to = *launch.reports;
  const u64 earliness = ~u64(iteration + 1);
  cancel_next(launch);
  if (atomicMax(&to.first_failure, earliness) < earliness)
    append(to.failures, to.failures_used, launch.first_site + site, iteration, values...);
}

template <class... T> __device__ __noinline__ void say(Launch launch, u32 site, i64 iteration, T... values) {
  append(launch.reports->notes, launch.reports->notes_used, launch.first_site + site, iteration, values...);
}

ADCC_INLINE bool first_time(u32& flag) { return *(volatile u32*)&flag == 0 && atomicExch(&flag, 1u) == 0; }

// ---- Loops

template <class T> ADCC_INLINE T first_iteration() { return T(blockIdx.x) * T(blockDim.x) + T(threadIdx.x); }
template <class T> ADCC_INLINE T grid_size() { return T(gridDim.x) * T(blockDim.x); }
ADCC_INLINE i64 trips(i64 start, i64 stop) { return start < stop ? sub(stop, start) : 0; }

// The values of a loop whose length is not known. `save` is false if the arena is full.
template <class T> struct Stack {
  T* items = nullptr;
  i64 capacity = 0;

  ADCC_INLINE T operator[](i64 position) const { return items[position]; }
  ADCC_INLINE bool save(const Launch& launch, i64 position, T value) {
    if (position >= capacity) {
      const i64 wanted = (2 * position + 32) / 8 * 8;
      const u64 bytes = wanted * sizeof(T), start = atomicAdd(&launch.arena->used, bytes);
      if (start + bytes > launch.arena_bytes) return false;
      T* larger = (T*)((char*)launch.arena + sizeof(u64) + start);
      for (i64 k = 0; k < capacity; ++k) larger[k] = items[k];
      items = larger, capacity = wanted;
    }
    items[position] = value;
    return true;
  }
};

// ---- Accumulation

#define ADCC_OPERATOR(Name, result) \
  struct Name { template <class T> ADCC_INLINE static T apply(T a, T b) { return T(result); } };
ADCC_OPERATOR(Add, add(a, b))
ADCC_OPERATOR(Mul, mul(a, b))
ADCC_OPERATOR(Min, minimum(a, b))
ADCC_OPERATOR(Max, maximum(a, b))
ADCC_OPERATOR(And, a & b)
ADCC_OPERATOR(Or, a | b)
ADCC_OPERATOR(Xor, a ^ b)

template <class Op, class T> ADCC_INLINE T update(Op, T& element, T value) {
  const T old = element;
  element = Op::apply(old, value);
  return old;
}

// Any operator on any type, by compare-and-swap on the word that holds the element.
template <class Op, class T> ADCC_INLINE T atomic(Op, T& element, T value) {
  const u32 offset = u64(&element) % sizeof(Wide<T>), shift = 8 * offset;
  Wide<T>* word = (Wide<T>*)((char*)&element - offset);
  for (Wide<T> seen = *(volatile Wide<T>*)word;;) {
    const Bits<T> old = Bits<T>(seen >> shift), next = bit_cast<Bits<T>>(Op::apply(bit_cast<T>(old), value));
    const Wide<T> found = old == next ? seen : atomicCAS(word, seen, seen ^ Wide<T>(old ^ next) << shift);
    if (found == seen) return bit_cast<T>(old);
    seen = found;
  }
}

#define ADCC_ATOMIC(Op, T, function, As) \
  ADCC_INLINE T atomic(Op, T& element, T value) { return T(function((As*)&element, As(value))); }
#define ADCC_INTEGER_ATOMICS(T, Unsigned)                                            \
  ADCC_ATOMIC(Add, T, atomicAdd, Unsigned) ADCC_ATOMIC(Xor, T, atomicXor, Unsigned) \
  ADCC_ATOMIC(And, T, atomicAnd, Unsigned) ADCC_ATOMIC(Or, T, atomicOr, Unsigned)   \
  ADCC_ATOMIC(Min, T, atomicMin, T) ADCC_ATOMIC(Max, T, atomicMax, T)
ADCC_INTEGER_ATOMICS(i32, u32)
ADCC_INTEGER_ATOMICS(u32, u32)
ADCC_INTEGER_ATOMICS(i64, u64)
ADCC_INTEGER_ATOMICS(u64, u64)
ADCC_ATOMIC(Add, f32, atomicAdd, f32)
ADCC_ATOMIC(Add, f64, atomicAdd, f64)

// For the first lane: the values of all 32, combined in a fixed order.
template <class Op, class T> ADCC_INLINE T warp_total(Op, T total) {
  for (int distance = 16; distance > 0; distance /= 2) {
    const Wide<T> other = __shfl_down_sync(0xffffffffu, Wide<T>(bit_cast<Bits<T>>(total)), distance);
    total = Op::apply(total, bit_cast<T>(Bits<T>(other)));
  }
  return total;
}

// A warp whose lanes all add to one element, as with sorted indices, needs only one atomic.
template <class T> ADCC_INLINE void add_by_warp(T& element, T value) {
#if __CUDA_ARCH__ >= 700
  if (int agree; __activemask() == 0xffffffffu && __match_all_sync(0xffffffffu, u64(&element), &agree)) {
    value = warp_total(Add(), value);
    if (threadIdx.x % 32) return;
  }
#endif
  atomicAdd(&element, value);
}

template <class T, int size> ADCC_INLINE void fill_by_block(T (&copy)[size], T value) {
  for (int k = threadIdx.x; k < size; k += blockDim.x) copy[k] = value;
  __syncthreads();
}

// Combines the threads' copies in a fixed order, into the block's row of `partials`. Blocks are whole warps.
template <class Op, class T, int size> ADCC_INLINE void reduce_block(Op, T (&own)[size], T* partials) {
  __shared__ T of_warp[8][size];
#pragma unroll(size <= 16 ? size : 1)  // a long array does not fit in registers
  for (int k = 0; k < size; ++k) {
    const T total = warp_total(Op(), own[k]);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32][k] = total;
  }
  __syncthreads();
  for (int k = threadIdx.x; k < size; k += blockDim.x) {
    T total = of_warp[0][k];
    for (u32 warp = 1; warp < blockDim.x / 32; ++warp) total = Op::apply(total, of_warp[warp][k]);
    partials[blockIdx.x * size + k] = total;
  }
  __syncthreads();  // the next reduction may use the same shared memory
}

// For a grid that may be larger than its loop. A block that had no iteration only passes on the operator's identity.
template <class Op, class T, int size> ADCC_INLINE void reduce_block(Op, T (&own)[size], T* partials, i64 iterations) {
  if (i64(blockIdx.x) * blockDim.x < iterations) return reduce_block(Op(), own, partials);
  for (int k = threadIdx.x; k < size; k += blockDim.x) partials[blockIdx.x * size + k] = own[0];
}

// A sum of floats that does not depend on their order. It starts as zero bytes.
//
// Each addend is cut at fixed binary places into 26-bit digits, which add exactly as integers. Place p goes to word
// p % words, under the tag p / words + 1. A word keeps only the digits with the highest tag that it has been sent,
// so at least 52 bits (for f64, 78) below the largest addend survive. Each word has room for 2^32 digits.
// The highest tag marks +infinity in word 0 and -infinity in word 1; NaN is both.
template <class T> struct Sum {
  static constexpr int words = sizeof(T) == 8 ? 4 : 3, digit_bits = 26, tag_shift = 59, not_finite = 31;
  static constexpr u64 zero = 1ull << (tag_shift - 1);
  u64 word[words];

  ADCC_INLINE void operator+=(T value) {
    const u64 bits = bit_cast<u64>(f64(value)), fraction = bits & ((1ull << 52) - 1);
    const int exponent = bits >> 52 & 0x7ff, sign = bits >> 63 ? -1 : 1;
    if (exponent == 0x7ff) {
      if (fraction || sign > 0) send(word[0], not_finite, 0);
      if (fraction || sign < 0) send(word[1], not_finite, 0);
      return;
    }
    const int lowest_bit = exponent ? exponent - 1 : 0;  // counted from 2^-1074
    u64 rest = fraction | u64(exponent != 0) << 52;
    for (int place = lowest_bit / digit_bits, shift = lowest_bit % digit_bits; rest; ++place, shift = 0) {
      const i64 digit = rest << shift & ((1ull << digit_bits) - 1);
      if (digit) send(word[place % words], place / words + 1, sign * digit);
      rest >>= digit_bits - shift;
    }
  }

  ADCC_INLINE static void send(u64& to, u64 tag, i64 digit) {
#if __CUDA_ARCH__ >= 800
    // Lanes that send to one word under one tag, as when all of them sum along an axis, need only one atomic.
    const u32 lanes = __activemask();
    if (int agree; __match_all_sync(lanes, u64(&to) ^ tag << tag_shift, &agree)) {
      digit = __reduce_add_sync(lanes, i32(digit));
      if (lanes & ((1u << threadIdx.x % 32) - 1)) return;
    }
#endif
    u64 seen = *(volatile u64*)&to;
    while (seen >> tag_shift < tag) {
      const u64 fresh = tag << tag_shift | zero, found = atomicCAS(&to, seen, fresh);
      seen = found == seen ? fresh : found;
    }
    // If the tag rises first, the digit lands under the wrong one and is taken back; that too may land wrongly.
    for (bool pending = seen >> tag_shift == tag; pending; digit = -digit) {
      const u64 landed = atomicAdd(&to, u64(digit)) >> tag_shift;
      pending = landed != tag, tag = landed;
    }
  }

  ADCC_INLINE T total() const {
    const bool above = word[0] >> tag_shift == not_finite, below = word[1] >> tag_shift == not_finite;
    if (above || below) return T(above && below ? not_a_number() : above ? infinity() : -infinity());
    int top = 0;
    for (int k = 0; k < words; ++k) top = maximum(top, (int(word[k] >> tag_shift) - 1) * words + k);
    f64 sum = 0;
    for (int place = top; place > top - words && place >= 0; --place) {
      const u64 held = word[place % words];
      if (int(held >> tag_shift) == place / words + 1)
        sum += ldexp(f64(i64((held & (2 * zero - 1)) - zero)), (place - top) * digit_bits);
    }
    return T(ldexp(sum, top * digit_bits - 1074));
  }
};

}  // namespace adcc

using namespace adcc;
#endif
