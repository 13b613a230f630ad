; Copies and zeroes strided arrays. See views.py. A row is a run along axis 0.

%Axis = type { i64, i64, i64 } ; destination stride, source stride, extent
%Move = type { i64, i64, ptr, ptr, i64, i64, [0 x %Axis] } ; chunks, items, destination, source, kind of row, axes

@adcc_zero = constant i64 0

declare i32 @adcc_parallel(ptr, ptr, i64)

define i32 @adcc_move(ptr %move) nounwind {
  %chunks = load i64, ptr %move
  %status = call i32 @adcc_parallel(ptr @move_chunk, ptr %move, i64 %chunks)
  ret i32 %status
}

; Moves an equal part of the items, counted in row order. Division is needed only where axis 1 starts over.
define internal i32 @move_chunk(ptr %move, i64 %chunk) nounwind {
entry:
  %header = load %Move, ptr %move
  %chunks = extractvalue %Move %header, 0
  %items = extractvalue %Move %header, 1
  %dst = extractvalue %Move %header, 2
  %src = extractvalue %Move %header, 3
  %kind = extractvalue %Move %header, 4
  %rank = extractvalue %Move %header, 5
  %axes = getelementptr %Move, ptr %move, i64 0, i32 6
  %inner = load [2 x %Axis], ptr %axes
  %dst_step = extractvalue [2 x %Axis] %inner, 0, 0
  %src_step = extractvalue [2 x %Axis] %inner, 0, 1
  %width = extractvalue [2 x %Axis] %inner, 0, 2
  %dst_pitch = extractvalue [2 x %Axis] %inner, 1, 0
  %src_pitch = extractvalue [2 x %Axis] %inner, 1, 1
  %height = extractvalue [2 x %Axis] %inner, 1, 2
  %scaled_start = mul i64 %items, %chunk
  %scaled_end = add i64 %scaled_start, %items
  %start = udiv i64 %scaled_start, %chunks
  %end = udiv i64 %scaled_end, %chunks
  br label %seek
seek:
  %position = phi i64 [ %start, %entry ], [ %reached, %next_row ]
  %row_number = udiv i64 %position, %width
  %first_column = urem i64 %position, %width
  %first_line = urem i64 %row_number, %height
  br label %axis
axis:
  %k = phi i64 [ 1, %seek ], [ %next_k, %axis ]
  %rest = phi i64 [ %row_number, %seek ], [ %next_rest, %axis ]
  %dst_outer = phi ptr [ %dst, %seek ], [ %dst_found, %axis ]
  %src_outer = phi ptr [ %src, %seek ], [ %src_found, %axis ]
  %axis.at = getelementptr %Axis, ptr %axes, i64 %k
  %this = load %Axis, ptr %axis.at
  %dst_stride = extractvalue %Axis %this, 0
  %src_stride = extractvalue %Axis %this, 1
  %extent = extractvalue %Axis %this, 2
  %index = urem i64 %rest, %extent
  %next_rest = udiv i64 %rest, %extent
  %dst_found = call ptr @advance(ptr %dst_outer, i64 %index, i64 %dst_stride)
  %src_found = call ptr @advance(ptr %src_outer, i64 %index, i64 %src_stride)
  %next_k = add i64 %k, 1
  %more_axes = icmp ult i64 %next_k, %rank
  br i1 %more_axes, label %axis, label %row
row:
  %at = phi i64 [ %position, %axis ], [ %reached, %next_row ]
  %column = phi i64 [ %first_column, %axis ], [ 0, %next_row ]
  %line = phi i64 [ %first_line, %axis ], [ %next_line, %next_row ]
  %dst_row = phi ptr [ %dst_found, %axis ], [ %dst_below, %next_row ]
  %src_row = phi ptr [ %src_found, %axis ], [ %src_below, %next_row ]
  %in_row = sub i64 %width, %column
  %in_chunk = sub i64 %end, %at
  %count = call i64 @llvm.umin.i64(i64 %in_row, i64 %in_chunk)
  %to = call ptr @advance(ptr %dst_row, i64 %column, i64 %dst_step)
  %from = call ptr @advance(ptr %src_row, i64 %column, i64 %src_step)
  call void @move_row(i64 %kind, ptr %to, i64 %dst_step, ptr %from, i64 %src_step, i64 %count)
  %reached = add i64 %at, %count
  %more = icmp ult i64 %reached, %end
  br i1 %more, label %next_row, label %done
next_row:
  %next_line = add i64 %line, 1
  %dst_below = getelementptr i8, ptr %dst_row, i64 %dst_pitch
  %src_below = getelementptr i8, ptr %src_row, i64 %src_pitch
  %same_plane = icmp ult i64 %next_line, %height
  br i1 %same_plane, label %row, label %seek
done:
  fence seq_cst ; Streaming stores are not ordered without one.
  ret i32 0
}

define internal ptr @advance(ptr %base, i64 %count, i64 %stride) alwaysinline {
  %offset = mul i64 %count, %stride
  %result = getelementptr i8, ptr %base, i64 %offset
  ret ptr %result
}

define internal void @move_row(i64 %kind, ptr %dst, i64 %dst_step, ptr %src, i64 %src_step, i64 %count) alwaysinline {
entry:
  %bytes = mul i64 %count, %dst_step
  switch i64 %kind, label %item [ i64 -1, label %copy  i64 -2, label %zero  i64 -3, label %stream ]
copy:
  call void @llvm.memcpy.p0.p0.i64(ptr %dst, ptr %src, i64 %bytes, i1 false)
  ret void
zero:
  call void @llvm.memset.p0.i64(ptr %dst, i8 0, i64 %bytes, i1 false)
  ret void
stream:
  call void @stream_zeros(ptr %dst, i64 %bytes)
  ret void
item:
  %left = phi i64 [ %count, %entry ], [ %next_left, %moved ]
  %to = phi ptr [ %dst, %entry ], [ %next_to, %moved ]
  %from = phi ptr [ %src, %entry ], [ %next_from, %moved ]
  switch i64 %kind, label %item1 [ i64 4, label %item4  i64 8, label %item8  i64 2, label %item2 ]
item1:
  %value1 = load i8, ptr %from, align 1
  store i8 %value1, ptr %to, align 1
  br label %moved
item2:
  %value2 = load i16, ptr %from, align 1
  store i16 %value2, ptr %to, align 1
  br label %moved
item4:
  %value4 = load i32, ptr %from, align 1
  store i32 %value4, ptr %to, align 1
  br label %moved
item8:
  %value8 = load i64, ptr %from, align 1
  store i64 %value8, ptr %to, align 1
  br label %moved
moved:
  %next_to = getelementptr i8, ptr %to, i64 %dst_step
  %next_from = getelementptr i8, ptr %from, i64 %src_step
  %next_left = sub i64 %left, 1
  %more = icmp ne i64 %next_left, 0
  br i1 %more, label %item, label %done
done:
  ret void
}

; Zeroes whole cache lines without first reading them from memory.
define internal void @stream_zeros(ptr %start, i64 %bytes) alwaysinline {
entry:
  %long = icmp uge i64 %bytes, 4096
  br i1 %long, label %align, label %tail
align:
  store <8 x i64> zeroinitializer, ptr %start, align 1
  %address = ptrtoint ptr %start to i64
  %negated = sub i64 0, %address
  %first = and i64 %negated, 63
  %last = sub i64 %bytes, 64
  br label %line
line:
  %offset = phi i64 [ %first, %align ], [ %next, %line ]
  %line.at = getelementptr i8, ptr %start, i64 %offset
  store <8 x i64> zeroinitializer, ptr %line.at, align 64, !nontemporal !{i32 1}
  %next = add i64 %offset, 64
  %more = icmp ule i64 %next, %last
  br i1 %more, label %line, label %tail
tail:
  %done = phi i64 [ 0, %entry ], [ %next, %line ]
  %tail.at = getelementptr i8, ptr %start, i64 %done
  %left = sub i64 %bytes, %done
  call void @llvm.memset.p0.i64(ptr %tail.at, i8 0, i64 %left, i1 false)
  ret void
}
