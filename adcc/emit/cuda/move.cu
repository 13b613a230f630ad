// Copies one strided array to another or, with no source, fills it. Strides count bytes; axis 0 varies fastest.
// It can also add floats, or add to the two words at `to` a digest of the source, which does not depend on the order.
enum : i64 { COPY, ADD, DIGEST };
struct Axis { i64 extent, to, from; };
struct Move { char* to; const char* from; u64 filling; i64 item, count, operation, rank; Axis axes[16]; };
static_assert(sizeof(Move) == 440, "the host packs this many bytes");

template <class T> ADCC_INLINE u64 move_item(const Move& move, char* to, const char* from) {
  if (move.operation == DIGEST) return *(const Bits<T>*)from;
  if (move.operation == ADD) update(Add(), *(T*)to, *(const T*)from);
  else *(Bits<T>*)to = from ? *(const Bits<T>*)from : Bits<T>(move.filling);
  return 0;
}

extern "C" __global__ void __launch_bounds__(256) adcc_move(const Move move) {
  u64 digest[2] = {};
  for (i64 k = first_iteration<i64>(); k < move.count; k += grid_size<i64>()) {
    i64 to = 0, from = 0, rest = k;
    for (int a = 0; a < move.rank; ++a) {
      const i64 index = rest % move.axes[a].extent;
      to += index * move.axes[a].to, from += index * move.axes[a].from, rest /= move.axes[a].extent;
    }
    const char* source = move.from ? move.from + from : nullptr;
    const u64 bits = move.item == 8   ? move_item<f64>(move, move.to + to, source)
                     : move.item == 4 ? move_item<f32>(move, move.to + to, source)
                     : move.item == 2 ? move_item<f16>(move, move.to + to, source)
                                      : move_item<u8>(move, move.to + to, source);
    if (move.operation == DIGEST) digest[0] += hash(bits + hash(2 * k + 1)), digest[1] += hash(bits ^ hash(2 * k + 2));
  }
  for (int half = 0; half < 2 && move.operation == DIGEST; ++half) {
    const u64 total = warp_total(Add(), digest[half]);
    if (threadIdx.x % 32 == 0) atomicAdd((u64*)move.to + half, total);
  }
}
