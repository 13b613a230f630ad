; Runs a list of calls. See calls.py.

%Replay = type { i64, ptr, ptr, i64 } ; count, functions, bytes objects, offset of an object's contents

; Returns the index at which it stopped in the high half, and the status in the low half.
define i64 @adcc_replay(ptr %args) nounwind {
entry:
  %replay = load %Replay, ptr %args
  %count = extractvalue %Replay %replay, 0
  %functions = extractvalue %Replay %replay, 1
  %objects = extractvalue %Replay %replay, 2
  %offset = extractvalue %Replay %replay, 3
  br label %head
head:
  %k = phi i64 [ 0, %entry ], [ %next, %call ]
  %more = icmp ult i64 %k, %count
  br i1 %more, label %poll, label %done
poll:
  %flag = load atomic i32, ptr @adcc_interrupted monotonic, align 4
  %interrupted = icmp ne i32 %flag, 0
  br i1 %interrupted, label %done, label %call
call:
  %fn.at = getelementptr ptr, ptr %functions, i64 %k
  %fn = load ptr, ptr %fn.at
  %object.at = getelementptr ptr, ptr %objects, i64 %k
  %object = load ptr, ptr %object.at
  %block = getelementptr i8, ptr %object, i64 %offset
  %returned = call i32 %fn(ptr %block)
  %next = add i64 %k, 1
  %failed = icmp ne i32 %returned, 0
  br i1 %failed, label %done, label %head
done:
  %status = phi i32 [ 0, %head ], [ 2, %poll ], [ %returned, %call ]
  %low = zext i32 %status to i64
  %high = shl i64 %k, 32
  %result = or i64 %high, %low
  ret i64 %result
}

; Sets this thread's rounding and flush-to-zero settings, and returns the old ones. -1 stands for IEEE 754's defaults.
define i64 @adcc_swap_float_mode(i64 %mode) nounwind {
  %old = call i64 @float_mode()
  %standard = call i64 @ieee_float_mode()
  %wants_standard = icmp eq i64 %mode, -1
  %new = select i1 %wants_standard, i64 %standard, i64 %mode
  call void @set_float_mode(i64 %new)
  ret i64 %old
}
