; What the pool needs of the processor, for one that has no file of its own.

; One short wait in a spin loop.
define internal void @pause() alwaysinline {
  ret void
}

; This thread's rounding and flush-to-zero settings.
define internal i64 @float_mode() alwaysinline {
  ret i64 0
}

define internal void @set_float_mode(i64 %mode) alwaysinline {
  ret void
}

; Those that round to nearest and keep subnormal numbers.
define internal i64 @ieee_float_mode() alwaysinline {
  ret i64 0
}
