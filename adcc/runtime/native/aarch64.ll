; What the pool needs of a 64-bit Arm processor. portable.ll says what each function is for.

declare void @llvm.aarch64.isb(i32)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define internal void @pause() alwaysinline {
  call void @llvm.aarch64.isb(i32 15) ; `yield` takes no time on most cores.
  ret void
}

define internal i64 @float_mode() alwaysinline {
  %mode = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) alwaysinline {
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret void
}

define internal i64 @ieee_float_mode() alwaysinline {
  ret i64 0
}
