; What exported kernels need in place of adcc's support library. All of it is weak: several objects can be linked
; together, and a program can define its own.

@adcc_interrupted = weak global i32 0
@adcc_last_report = weak global ptr null
@adcc_threads = weak global i64 256 ; a program's own adcc_parallel may have any number

; Runs every chunk in order on the calling thread, and returns the largest status.
define weak i32 @adcc_parallel(ptr %task, ptr %env, i64 %chunks) nounwind {
start:
  br label %test
test:
  %chunk = phi i64 [0, %start], [%next, %run]
  %worst = phi i32 [0, %start], [%worse, %run]
  %more = icmp slt i64 %chunk, %chunks
  br i1 %more, label %run, label %done
run:
  %status = call i32 %task(ptr %env, i64 %chunk)
  %is_worse = icmp sgt i32 %status, %worst
  %worse = select i1 %is_worse, i32 %status, i32 %worst
  %next = add i64 %chunk, 1
  br label %test
done:
  ret i32 %worst
}

define weak void @adcc_report(ptr %args, ptr %site, ptr %values) nounwind {
  store atomic ptr %site, ptr @adcc_last_report monotonic, align 8
  ret void
}
