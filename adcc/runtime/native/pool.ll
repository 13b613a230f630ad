; The thread pool.
;
; Each thread has a slot; the caller's is slot 0. A job gives each slot a contiguous share of the chunks. A thread
; takes chunks from the front of its own share, and then from the back of the others'. The caller waits for chunks,
; never for workers, so a worker may turn up late, even during another job. That is safe because a thread reads the
; job only after it has claimed a chunk, and the job cannot end until it has counted that chunk as done.

%Slot = type {
  i64,       ; share: the unclaimed chunks, as first + (end << 32)
  i64,       ; the number of the last job that this thread was asked to join
  i64,       ; 1 while the thread wants waking; whoever resets it owes the lock one release
  ptr,       ; the lock that the thread sleeps on, held at all other times
  [12 x i64] ; keeps slots on separate cache lines
}
%Job = type {
  ptr, ; function
  ptr, ; its environment
  i64, ; the caller's float mode: a chunk must give the same bits on any thread
  i64, ; the number of slots in use
  i64, ; chunks not yet counted as done
  i32  ; the largest status so far
}
%Owner = type {
  i64,       ; 1 while a caller has the pool
  i64,       ; slots that are ready for use
  i64,       ; jobs so far
  [13 x i64]
}

@adcc_threads = global i64 1
@adcc_spins = global i64 0
@slots = internal global [1024 x %Slot] zeroinitializer, align 128
@job = internal global %Job zeroinitializer, align 128
@owner = internal global %Owner zeroinitializer, align 128

; These three need no GIL.
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_yield()

define i32 @adcc_parallel(ptr %fn, ptr %env, i64 %chunks) nounwind noinline {
entry:
  %threads = load atomic i64, ptr @adcc_threads monotonic, align 8
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %chunks)
  %several = icmp sgt i64 %wanted, 1
  br i1 %several, label %take, label %alone
take:
  %taken = atomicrmw xchg ptr @owner, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %staff, label %alone
staff:
  %team = call i64 @start_threads(i64 %wanted)
  %staffed = icmp sgt i64 %team, 1
  br i1 %staffed, label %share, label %give_up
give_up:
  store atomic i64 0, ptr @owner release, align 8
  br label %alone
alone:
  %own_status = call i32 @run_alone(ptr %fn, ptr %env, i64 %chunks)
  ret i32 %own_status
share:
  call void @publish(ptr %fn, ptr %env, i64 %chunks, i64 %team)
  call void @take_part(i64 0)
  %left.at = getelementptr %Job, ptr @job, i64 0, i32 4
  br label %check
check:
  %left = load atomic i64, ptr %left.at acquire, align 8
  %finished = icmp eq i64 %left, 0
  br i1 %finished, label %done, label %wait
wait:
  call void @await_change(i64 0, ptr %left.at, i64 %left)
  br label %check
done:
  %status.at = getelementptr %Job, ptr @job, i64 0, i32 5
  %status = load atomic i32, ptr %status.at monotonic, align 4
  store atomic i64 0, ptr @owner release, align 8
  ret i32 %status
}

; A forked child has none of its parent's threads.
define void @adcc_forget_workers() nounwind {
  %ready.at = getelementptr %Owner, ptr @owner, i64 0, i32 1
  %ready = load i64, ptr %ready.at
  %bytes = mul i64 %ready, 128
  call void @llvm.memset.p0.i64(ptr @slots, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr %ready.at
  store i64 0, ptr @owner
  ret void
}

define internal i32 @run_alone(ptr %fn, ptr %env, i64 %chunks) alwaysinline {
entry:
  br label %head
head:
  %chunk = phi i64 [ 0, %entry ], [ %next, %body ]
  %status = phi i32 [ 0, %entry ], [ %worst, %body ]
  %more = icmp slt i64 %chunk, %chunks
  br i1 %more, label %body, label %done
body:
  %returned = call i32 %fn(ptr %env, i64 %chunk)
  %worst = call i32 @llvm.umax.i32(i32 %status, i32 %returned)
  %next = add i64 %chunk, 1
  br label %head
done:
  ret i32 %status
}

; Returns how many of the wanted slots are ready, which is fewer if the system refuses a thread.
define internal i64 @start_threads(i64 %wanted) alwaysinline {
entry:
  %attributes = alloca [16 x i64], align 16
  %thread = alloca i64
  %ready.at = getelementptr %Owner, ptr @owner, i64 0, i32 1
  br label %head
head:
  %ready = load i64, ptr %ready.at
  %short = icmp slt i64 %ready, %wanted
  br i1 %short, label %find_lock, label %done
find_lock:
  %lock.at = getelementptr %Slot, ptr @slots, i64 %ready, i32 3
  %old_lock = load ptr, ptr %lock.at
  %has_lock = icmp ne ptr %old_lock, null
  br i1 %has_lock, label %locked, label %make_lock
make_lock:
  %lock = call ptr @PyThread_allocate_lock()
  %no_lock = icmp eq ptr %lock, null
  br i1 %no_lock, label %done, label %hold_lock
hold_lock:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.at
  br label %locked
locked:
  %is_caller = icmp eq i64 %ready, 0
  br i1 %is_caller, label %started, label %start
start:
  %id = inttoptr i64 %ready to ptr
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @worker, ptr %id)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %refused = icmp ne i32 %error, 0
  br i1 %refused, label %done, label %started
started:
  %next = add i64 %ready, 1
  store i64 %next, ptr %ready.at
  br label %head
done:
  %team = call i64 @llvm.smin.i64(i64 %ready, i64 %wanted)
  ret i64 %team
}

define internal void @publish(ptr %fn, ptr %env, i64 %chunks, i64 %team) alwaysinline {
entry:
  %env.at = getelementptr %Job, ptr @job, i64 0, i32 1
  %mode.at = getelementptr %Job, ptr @job, i64 0, i32 2
  %team.at = getelementptr %Job, ptr @job, i64 0, i32 3
  %left.at = getelementptr %Job, ptr @job, i64 0, i32 4
  %status.at = getelementptr %Job, ptr @job, i64 0, i32 5
  %mode = call i64 @float_mode()
  store ptr %fn, ptr @job
  store ptr %env, ptr %env.at
  store i64 %mode, ptr %mode.at
  store atomic i64 %team, ptr %team.at monotonic, align 8
  store atomic i64 %chunks, ptr %left.at monotonic, align 8
  store atomic i32 0, ptr %status.at monotonic, align 4
  %jobs.at = getelementptr %Owner, ptr @owner, i64 0, i32 2
  %jobs = load i64, ptr %jobs.at
  %number = add i64 %jobs, 1
  store i64 %number, ptr %jobs.at
  br label %slot
slot: ; Last slot first, so that a thread's invitation follows those of the threads that it must wake.
  %above = phi i64 [ %team, %entry ], [ %id, %slot ]
  %end = phi i64 [ %chunks, %entry ], [ %first, %slot ]
  %id = sub i64 %above, 1
  %scaled = mul i64 %id, %chunks
  %first = udiv i64 %scaled, %team
  %high = shl i64 %end, 32
  %share = or i64 %high, %first
  %share.at = getelementptr %Slot, ptr @slots, i64 %id, i32 0
  %invitation.at = getelementptr %Slot, ptr @slots, i64 %id, i32 1
  store atomic i64 %share, ptr %share.at release, align 8
  store atomic i64 %number, ptr %invitation.at release, align 8
  %more = icmp ne i64 %id, 0
  br i1 %more, label %slot, label %done
done:
  ret void
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %id = ptrtoint ptr %argument to i64
  %invitation.at = getelementptr %Slot, ptr @slots, i64 %id, i32 1
  br label %idle
idle:
  %seen = phi i64 [ 0, %entry ], [ %invitation, %idle ]
  call void @await_change(i64 %id, ptr %invitation.at, i64 %seen)
  %invitation = load atomic i64, ptr %invitation.at acquire, align 8
  call void @take_part(i64 %id)
  br label %idle
}

; Wakes up to four more threads, since each waking is a system call, and then empties every share, its own first.
define internal void @take_part(i64 %id) nounwind noinline {
entry:
  %team.at = getelementptr %Job, ptr @job, i64 0, i32 3
  %left.at = getelementptr %Job, ptr @job, i64 0, i32 4
  %team = load atomic i64, ptr %team.at monotonic, align 8
  %before_children = mul i64 %id, 4
  %after_children = add i64 %before_children, 5
  %children_end = call i64 @llvm.umin.i64(i64 %after_children, i64 %team)
  fence seq_cst
  br label %children
children:
  %previous = phi i64 [ %before_children, %entry ], [ %child, %wake ]
  %child = add i64 %previous, 1
  %has_child = icmp ult i64 %child, %children_end
  br i1 %has_child, label %wake, label %shares
wake:
  call void @wake(i64 %child)
  br label %children
shares:
  %step = phi i64 [ 0, %children ], [ %next, %shares ]
  %unwrapped = add i64 %id, %step
  %victim = urem i64 %unwrapped, %team
  %own = icmp eq i64 %step, 0
  call void @empty_share(i64 %victim, i1 %own)
  %next = add i64 %step, 1
  %more_shares = icmp ult i64 %next, %team
  %left = load atomic i64, ptr %left.at monotonic, align 8
  %unfinished = icmp ne i64 %left, 0
  %more = and i1 %more_shares, %unfinished
  br i1 %more, label %shares, label %done
done:
  ret void
}

define internal void @empty_share(i64 %id, i1 %from_front) alwaysinline {
entry:
  %share.at = getelementptr %Slot, ptr @slots, i64 %id, i32 0
  %env.at = getelementptr %Job, ptr @job, i64 0, i32 1
  %mode.at = getelementptr %Job, ptr @job, i64 0, i32 2
  %left.at = getelementptr %Job, ptr @job, i64 0, i32 4
  %status.at = getelementptr %Job, ptr @job, i64 0, i32 5
  %change = select i1 %from_front, i64 1, i64 -4294967296
  br label %look
look:
  %count = phi i64 [ 0, %entry ], [ %count, %claim ], [ %counted, %run ], [ %counted, %fail ]
  %share = load atomic i64, ptr %share.at monotonic, align 8
  %first = and i64 %share, 4294967295
  %end = lshr i64 %share, 32
  %any = icmp ult i64 %first, %end
  br i1 %any, label %claim, label %emptied
claim:
  %rest = add i64 %share, %change
  %swap = cmpxchg ptr %share.at, i64 %share, i64 %rest acquire monotonic
  %claimed = extractvalue { i64, i1 } %swap, 1
  br i1 %claimed, label %check_mode, label %look
check_mode:
  %is_first = icmp eq i64 %count, 0
  br i1 %is_first, label %set_mode, label %run
set_mode:
  %mode = load i64, ptr %mode.at
  call void @set_float_mode(i64 %mode)
  br label %run
run:
  %last = sub i64 %end, 1
  %chunk = select i1 %from_front, i64 %first, i64 %last
  %fn = load ptr, ptr @job
  %env = load ptr, ptr %env.at
  %status = call i32 %fn(ptr %env, i64 %chunk)
  %counted = add i64 %count, 1
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %fail, label %look
fail:
  atomicrmw umax ptr %status.at, i32 %status monotonic
  br label %look
emptied:
  %worked = icmp ne i64 %count, 0
  br i1 %worked, label %count_done, label %done
count_done:
  %left = atomicrmw sub ptr %left.at, i64 %count seq_cst
  %finished = icmp eq i64 %left, %count
  br i1 %finished, label %wake_caller, label %done
wake_caller:
  call void @wake(i64 0)
  br label %done
done:
  ret void
}

; Spins and then sleeps until %word is no longer %seen. It may return early.
define internal void @await_change(i64 %id, ptr %word, i64 %seen) nounwind noinline {
entry:
  %limit = load atomic i64, ptr @adcc_spins monotonic, align 8
  %is_worker = icmp ne i64 %id, 0
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %spun, %spin ], [ %spun, %yield ]
  %now = load atomic i64, ptr %word monotonic, align 8
  %changed = icmp ne i64 %now, %seen
  br i1 %changed, label %done, label %unchanged
unchanged:
  %patient = icmp ult i64 %spins, %limit
  br i1 %patient, label %spin, label %doze
spin: ; An idle worker may be on the caller's core, so it yields now and then. The caller would only lose its turn.
  call void @pause()
  %spun = add i64 %spins, 1
  %phase = and i64 %spun, 511
  %due = icmp eq i64 %phase, 0
  %polite = and i1 %due, %is_worker
  br i1 %polite, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
doze:
  %asleep.at = getelementptr %Slot, ptr @slots, i64 %id, i32 2
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %last_look = load atomic i64, ptr %word seq_cst, align 8
  %just_changed = icmp ne i64 %last_look, %seen
  br i1 %just_changed, label %cancel, label %sleep
cancel:
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %release_is_coming = icmp eq i64 %asleep, 0
  br i1 %release_is_coming, label %sleep, label %done
sleep:
  %lock.at = getelementptr %Slot, ptr @slots, i64 %id, i32 3
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret void
}

define internal void @wake(i64 %id) nounwind noinline {
entry:
  %asleep.at = getelementptr %Slot, ptr @slots, i64 %id, i32 2
  %seems = load atomic i64, ptr %asleep.at seq_cst, align 8
  %seems_asleep = icmp ne i64 %seems, 0
  br i1 %seems_asleep, label %reset, label %done
reset:
  %was = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %was_asleep = icmp ne i64 %was, 0
  br i1 %was_asleep, label %release, label %done
release:
  %lock.at = getelementptr %Slot, ptr @slots, i64 %id, i32 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}
