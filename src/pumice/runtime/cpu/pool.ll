; Runs a table of commands, and shares each one's workgroups out among threads.
;
; A command is int64: its kernel, its own length, the places in the frame of its count of workgroups
; and of its count of chunks, and then its operands.
;
; Each thread has a share of the chunks. It claims one by counting its share down, and then helps
; with the others' shares. So the caller waits only for chunks that have begun, and never for a
; thread that sleeps or is gone. The job cannot change while a claimed chunk is unfinished.

; The kernel, the frame, the operands, and the counts of workgroups, chunks and threads.
%Job = type { ptr, ptr, ptr, i64, i64, i64 }
; Each part has two cache lines: the job, the finished chunks, whether a table is running, and then
; what is left of each share.
%Lines = type [16 x i64]

define internal void @relax(i64 %spins, ptr %yield) nounwind alwaysinline {
  PAUSE
  %low = and i64 %spins, 127
  %is_due = icmp eq i64 %low, 127
  br i1 %is_due, label %give_way, label %end
give_way:
  call i32 %yield()
  br label %end
end:
  ret void
}

; Where the `part`-th of `parts` equal parts of `count` starts.
define internal i64 @start(i64 %count, i64 %part, i64 %parts) nounwind alwaysinline {
  %product = mul i64 %count, %part
  %start = udiv i64 %product, %parts
  ret i64 %start
}

; Take the chunks that are left of one share. It tells whether there were any.
define internal i1 @drain(ptr %pool, i64 %share, ptr %scratch) nounwind {
entry:
  %line = add i64 %share, 3
  %left = getelementptr %Lines, ptr %pool, i64 %line
  %finished = getelementptr %Lines, ptr %pool, i64 1
  br label %look
look:
  %has_worked = phi i1 [ false, %entry ], [ true, %count ]
  %seen = load atomic i64, ptr %left monotonic, align 8
  %has_any = icmp sgt i64 %seen, 0
  br i1 %has_any, label %claim, label %end
claim:
  %claimed = atomicrmw sub ptr %left, i64 1 acquire
  %is_mine = icmp sgt i64 %claimed, 0
  br i1 %is_mine, label %locate, label %end
locate:
  %job = load %Job, ptr %pool
  %kernel = extractvalue %Job %job, 0
  %frame = extractvalue %Job %job, 1
  %operands = extractvalue %Job %job, 2
  %groups = extractvalue %Job %job, 3
  %chunks = extractvalue %Job %job, 4
  %threads = extractvalue %Job %job, 5
  %next_share = add i64 %share, 1
  %share_end = call i64 @start(i64 %chunks, i64 %next_share, i64 %threads)
  %chunk = sub i64 %share_end, %claimed
  %next_chunk = add i64 %chunk, 1
  %first = call i64 @start(i64 %groups, i64 %chunk, i64 %chunks)
  %stop = call i64 @start(i64 %groups, i64 %next_chunk, i64 %chunks)
  %goes_on = call i1 @goes_on(ptr %frame)
  br i1 %goes_on, label %work, label %count
work:
  call void %kernel(ptr %frame, ptr %operands, i64 %first, i64 %stop, ptr %scratch)
  br label %count
count:
  atomicrmw add ptr %finished, i64 1 release
  br label %look
end:
  ret i1 %has_worked
}

define internal i1 @goes_on(ptr %frame) nounwind alwaysinline {
  %flag = getelementptr i64, ptr %frame, i64 STOP
  %halt = load atomic i64, ptr %flag monotonic, align 8
  %goes_on = icmp eq i64 %halt, 0
  ret i1 %goes_on
}

; Drain each share, from that after the thread's own.
define internal void @help(ptr %pool, i64 %thread, i64 %threads, ptr %scratch) nounwind {
entry:
  br label %loop
loop:
  %turn = phi i64 [ 1, %entry ], [ %next, %loop ]
  %sum = add i64 %thread, %turn
  %share = urem i64 %sum, %threads
  call i1 @drain(ptr %pool, i64 %share, ptr %scratch)
  %next = add i64 %turn, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %loop, label %end
end:
  ret void
}

; A helper's work. It returns once it has spun `patience` times with no table running.
define void @serve(ptr %pool, i64 %thread, i64 %patience, ptr %scratch, ptr %yield) nounwind {
entry:
  %running = getelementptr %Lines, ptr %pool, i64 2
  %team = getelementptr %Job, ptr %pool, i64 0, i32 5
  br label %loop
loop:
  %spins = phi i64 [ 0, %entry ], [ 0, %others ], [ %kept, %wait ]
  %has_worked = call i1 @drain(ptr %pool, i64 %thread, ptr %scratch)
  br i1 %has_worked, label %others, label %wait
others:
  %threads = load atomic i64, ptr %team monotonic, align 8
  call void @help(ptr %pool, i64 %thread, i64 %threads, ptr %scratch)
  br label %loop
wait:
  call void @relax(i64 %spins, ptr %yield)
  %wanted = load atomic i64, ptr %running monotonic, align 8
  %is_wanted = icmp ult i64 %thread, %wanted
  %next = add i64 %spins, 1
  %wrapped = and i64 %next, 127
  %kept = select i1 %is_wanted, i64 %wrapped, i64 %next
  %is_patient = icmp ult i64 %kept, %patience
  br i1 %is_patient, label %loop, label %end
end:
  ret void
}

define internal void @share_out(ptr %pool, %Job %job, ptr %scratch, ptr %yield) nounwind {
entry:
  %chunks = extractvalue %Job %job, 4
  %threads = extractvalue %Job %job, 5
  %finished = getelementptr %Lines, ptr %pool, i64 1
  store %Job %job, ptr %pool
  store atomic i64 0, ptr %finished monotonic, align 8
  br label %deal
deal:
  %share = phi i64 [ 0, %entry ], [ %next_share, %deal ]
  %next_share = add i64 %share, 1
  %first = call i64 @start(i64 %chunks, i64 %share, i64 %threads)
  %stop = call i64 @start(i64 %chunks, i64 %next_share, i64 %threads)
  %own = sub i64 %stop, %first
  %line = add i64 %share, 3
  %left = getelementptr %Lines, ptr %pool, i64 %line
  store atomic i64 %own, ptr %left release, align 8
  %more = icmp ult i64 %next_share, %threads
  br i1 %more, label %deal, label %work
work:
  call i1 @drain(ptr %pool, i64 0, ptr %scratch)
  call void @help(ptr %pool, i64 0, i64 %threads, ptr %scratch)
  br label %look
look:
  %spins = phi i64 [ 0, %work ], [ %next_spin, %wait ]
  %done = load atomic i64, ptr %finished acquire, align 8
  %is_over = icmp eq i64 %done, %chunks
  br i1 %is_over, label %end, label %wait
wait:
  call void @relax(i64 %spins, ptr %yield)
  %next_spin = add i64 %spins, 1
  br label %look
end:
  ret void
}

define void @execute(
  ptr %frame, ptr %table, ptr %table_end, ptr %pool, i64 %threads, ptr %scratch, ptr %yield
) nounwind {
entry:
  %running = getelementptr %Lines, ptr %pool, i64 2
  store atomic i64 %threads, ptr %running monotonic, align 8
  br label %loop
loop:
  %command = phi ptr [ %table, %entry ], [ %following, %whole ], [ %following, %shared ]
  %has_more = icmp ult ptr %command, %table_end
  %goes_on = call i1 @goes_on(ptr %frame)
  %continues = and i1 %has_more, %goes_on
  br i1 %continues, label %decode, label %end
decode:
  %head = load { ptr, i64, i64, i64 }, ptr %command
  %kernel = extractvalue { ptr, i64, i64, i64 } %head, 0
  %length = extractvalue { ptr, i64, i64, i64 } %head, 1
  %groups_place = extractvalue { ptr, i64, i64, i64 } %head, 2
  %chunks_place = extractvalue { ptr, i64, i64, i64 } %head, 3
  %groups_at = getelementptr i64, ptr %frame, i64 %groups_place
  %chunks_at = getelementptr i64, ptr %frame, i64 %chunks_place
  %groups = load i64, ptr %groups_at
  %chunks = load i64, ptr %chunks_at
  %operands = getelementptr i64, ptr %command, i64 4
  %following = getelementptr i64, ptr %command, i64 %length
  %is_cut = icmp ugt i64 %chunks, 1
  br i1 %is_cut, label %shared, label %whole
whole:
  call void %kernel(ptr %frame, ptr %operands, i64 0, i64 %groups, ptr %scratch)
  br label %loop
shared:
  %job0 = insertvalue %Job poison, ptr %kernel, 0
  %job1 = insertvalue %Job %job0, ptr %frame, 1
  %job2 = insertvalue %Job %job1, ptr %operands, 2
  %job3 = insertvalue %Job %job2, i64 %groups, 3
  %job4 = insertvalue %Job %job3, i64 %chunks, 4
  %job = insertvalue %Job %job4, i64 %threads, 5
  call void @share_out(ptr %pool, %Job %job, ptr %scratch, ptr %yield)
  br label %loop
end:
  store atomic i64 0, ptr %running monotonic, align 8
  ret void
}

; A kernel whose workgroups are bytes, and whose operands are a source and a target.
define void @copy(ptr %frame, ptr %operands, i64 %first, i64 %stop, ptr %scratch) nounwind {
  %source = call ptr @operand(ptr %frame, ptr %operands, i64 0, i64 %first)
  %target = call ptr @operand(ptr %frame, ptr %operands, i64 1, i64 %first)
  %bytes = sub i64 %stop, %first
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  ret void
}

define internal ptr @operand(ptr %frame, ptr %operands, i64 %number, i64 %skipped) nounwind {
  %pair_at = getelementptr { i64, i64 }, ptr %operands, i64 %number
  %pair = load { i64, i64 }, ptr %pair_at
  %place = extractvalue { i64, i64 } %pair, 0
  %more = extractvalue { i64, i64 } %pair, 1
  %given_at = getelementptr i64, ptr %frame, i64 %place
  %given = load i64, ptr %given_at
  %start = add i64 %given, %more
  %address = add i64 %start, %skipped
  %pointer = inttoptr i64 %address to ptr
  ret ptr %pointer
}

declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
