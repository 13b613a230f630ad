; What the pool needs of an x86-64 processor. portable.ll says what each function is for.

declare void @llvm.x86.sse2.pause()
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal void @pause() alwaysinline {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @float_mode() alwaysinline {
  %cell = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %register = load i32, ptr %cell
  %controls = and i32 %register, -64 ; The low six bits only record past exceptions.
  %mode = zext i32 %controls to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) alwaysinline {
  %cell = alloca i32
  %register = trunc i64 %mode to i32
  store i32 %register, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}

define internal i64 @ieee_float_mode() alwaysinline {
  ret i64 8064 ; every exception masked
}
