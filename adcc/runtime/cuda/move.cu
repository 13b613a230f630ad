// Copies one strided array to another or, with no source, fills it. Strides count bytes; axis 0 varies fastest.
struct Axis { i64 extent, to, from; };
struct Move { char* to; const char* from; u64 filling; i64 item, count, rank; Axis axes[16]; };

template <class T> ADCC_INLINE void put(char* to, const char* from, u64 filling) {
  *(T*)to = from ? *(const T*)from : T(filling);
}

extern "C" __global__ void __launch_bounds__(256) adcc_move(const Move move) {
  for (i64 k = first_iteration<i64>(); k < move.count; k += grid_size<i64>()) {
    i64 to = 0, from = 0, rest = k;
    for (int a = 0; a < move.rank; ++a) {
      const i64 index = rest % move.axes[a].extent;
      to += index * move.axes[a].to, from += index * move.axes[a].from, rest /= move.axes[a].extent;
    }
    const char* source = move.from ? move.from + from : nullptr;
    if (move.item == 8) put<u64>(move.to + to, source, move.filling);
    else if (move.item == 4) put<u32>(move.to + to, source, move.filling);
    else if (move.item == 2) put<u16>(move.to + to, source, move.filling);
    else put<u8>(move.to + to, source, move.filling);
  }
}
