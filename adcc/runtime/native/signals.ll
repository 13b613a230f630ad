; Ctrl-C, and calls back into Python. See signals.py.

@adcc_interrupted = global i32 0, align 128
@adcc_interrupt_deferred = global i32 0
@adcc_next_handler = global ptr null

declare void @python_report(ptr, ptr, ptr)
declare i32 @PyErr_SetInterruptEx(i32)

define void @adcc_on_interrupt(i32 %signal) nounwind {
  store atomic i32 1, ptr @adcc_interrupted seq_cst, align 4
  %next = load ptr, ptr @adcc_next_handler
  call void %next(i32 %signal)
  ret void
}

define void @adcc_report(ptr %args, ptr %site, ptr %values) nounwind {
  call void @python_report(ptr %args, ptr %site, ptr %values)
  %deferred = atomicrmw xchg ptr @adcc_interrupt_deferred, i32 0 seq_cst
  %again = icmp ne i32 %deferred, 0
  br i1 %again, label %raise, label %done
raise:
  call i32 @PyErr_SetInterruptEx(i32 2) ; SIGINT
  br label %done
done:
  ret void
}
