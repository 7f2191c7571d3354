"""Emits an XLA FFI handler that shares a kernel's chunks among XLA's threads.

A call allocates a job: three counters, then each buffer's address. The last thread to release it
frees it. The caller waits for chunks and never for threads, so a busy pool cannot deadlock.
"""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from resnets.ops.cpu import ffi_header
from resnets.ops.cpu.vector_ir import (
    I32,
    I64,
    POINTER,
    Pointer,
    Value,
    begin_function,
    call_function,
    loop,
    minimum,
    state,
)

NEXT_CHUNK, FINISHED_CHUNKS, REFERENCES, BUFFERS = range(4)  # The 64-bit words of a job.
_VOID = ir.VoidType()


class Kernel(NamedTuple):
    """`run_chunk(chunk, buffers)` may run on any thread. `finish(buffers)` runs after them all."""

    run_chunk: Callable[[Value, dict[str, Pointer]], None]
    finish: Callable[[dict[str, Pointer]], None]
    chunk_count: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _get_word(pointer: Any, index: int) -> Any:
    return state.builder.gep(pointer, [I64(index)], source_etype=I64)


def _get_field(struct: Any, path: str) -> Any:
    return state.builder.gep(struct, [I64(ffi_header.get_offset(path))], source_etype=ir.IntType(8))


def _load_field(struct: Any, path: str, field_type: Any = POINTER) -> Any:
    return state.builder.load(_get_field(struct, path), typ=field_type)


def _is_not_null(pointer: Any) -> Any:
    return state.builder.icmp_unsigned("!=", state.builder.ptrtoint(pointer, I64), I64(0))


def _allocate_words(count: int) -> Any:
    with state.builder.goto_entry_block():
        words = state.builder.alloca(I64, count)
    words.type = POINTER
    return words


def _call_api(frame: Any, name: str, **fields: Any) -> Any:
    """Calls XLA_FFI_<name> with a struct of `fields`, and returns its error."""
    size = ctypes.sizeof(ffi_header.parse_struct(f"{name}_Args"))
    arguments = _allocate_words(size // 8)
    for field, value in {"struct_size": I64(size), "extension_start": I64(0), **fields}.items():
        state.builder.store(value, _get_field(arguments, f"{name}_Args.{field}"))
    signature = ir.FunctionType(_VOID if name == "Error_Destroy" else POINTER, [POINTER])
    function = _load_field(
        _load_field(frame, "CallFrame.api"), f"Api.{name}", signature.as_pointer()
    )
    return state.builder.call(function, [arguments])


def _increment(job: Any, counter: int, amount: int) -> Any:
    return state.builder.atomic_rmw("add", _get_word(job, counter), I64(amount), "seq_cst")


def _release(job: Any) -> None:
    is_last = state.builder.icmp_signed("==", _increment(job, REFERENCES, -1), I64(1))
    with state.builder.if_then(is_last):
        call_function("free", _VOID, job)


def _load_buffers(job: Any, kernel: Kernel) -> dict[str, Pointer]:
    return {
        name: Pointer(state.builder.load(_get_word(job, index), typ=POINTER))
        for index, name in enumerate(kernel.inputs + kernel.outputs, BUFFERS)
    }


def _emit_worker(module: Any, kernel: Kernel, lanes: int) -> Any:
    """Emits a function that takes chunks until none is left."""
    worker = begin_function(module, "worker", _VOID, lanes)
    worker.attributes.add("noinline")
    builder, (job,) = state.builder, worker.args
    take, run, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(take)
    builder.position_at_end(take)
    chunk = _increment(job, NEXT_CHUNK, 1)
    builder.cbranch(builder.icmp_signed("<", chunk, I64(kernel.chunk_count)), run, end)
    builder.position_at_end(run)
    kernel.run_chunk(Value(chunk), _load_buffers(job, kernel))
    _increment(job, FINISHED_CHUNKS, 1)
    builder.branch(take)
    builder.position_at_end(end)
    builder.ret_void()
    return worker


def _answer_metadata_query(frame: Any) -> None:
    """At registration, XLA calls a handler with an extension, which asks for its API version."""
    extension = _load_field(frame, "CallFrame.extension_start")
    with state.builder.if_then(_is_not_null(extension)):
        metadata = _load_field(extension, "Metadata_Extension.metadata")
        for field, number in zip(("major", "minor"), ffi_header.get_version(), strict=True):
            address = _get_field(metadata, f"Metadata.api_version.{field}_version")
            state.builder.store(I32(number), address)
        state.builder.ret(POINTER(None))


def _create_job(frame: Any, kernel: Kernel) -> Any:
    builder = state.builder
    buffers = [("args", index) for index in range(len(kernel.inputs))]
    buffers += [("rets", index) for index in range(len(kernel.outputs))]
    job = call_function("malloc", POINTER, I64(8 * (BUFFERS + len(buffers))))
    for counter, value in (NEXT_CHUNK, 0), (FINISHED_CHUNKS, 0), (REFERENCES, 1):
        builder.store(I64(value), _get_word(job, counter))
    for word, (table, index) in enumerate(buffers, BUFFERS):
        entry = _get_word(_load_field(frame, f"CallFrame.{table}.{table}"), index)
        data = _load_field(builder.load(entry, typ=POINTER), "Buffer.data")
        builder.store(data, _get_word(job, word))
    return job


def _schedule_tasks(frame: Any, task: Any, job: Any, chunk_count: int) -> None:
    """Without a thread pool, XLA returns errors, and the calling thread runs every chunk."""
    builder, context = state.builder, _load_field(frame, "CallFrame.ctx")
    builder.store(I64(1), thread_count := _allocate_words(1))
    error = _call_api(frame, "ThreadPool_NumThreads", ctx=context, num_threads=thread_count)
    with builder.if_then(_is_not_null(error)):
        _call_api(frame, "Error_Destroy", error=error)
    for _ in loop(minimum(Value(builder.load(thread_count, typ=I64)), chunk_count), start=1):
        _increment(job, REFERENCES, 1)
        address = builder.ptrtoint(task, I64)
        error = _call_api(frame, "ThreadPool_Schedule", ctx=context, task=address, data=job)
        with builder.if_then(_is_not_null(error)):
            _call_api(frame, "Error_Destroy", error=error)
            _release(job)


def _wait_for_chunks(job: Any, chunk_count: int) -> None:
    builder = state.builder
    check, wait, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    finished = builder.load_atomic(_get_word(job, FINISHED_CHUNKS), "acquire", 8, typ=I64)
    builder.cbranch(builder.icmp_signed("<", finished, I64(chunk_count)), wait, end)
    builder.position_at_end(wait)
    call_function("sched_yield", I32)  # On a busy machine, the last chunk may need this core.
    builder.branch(check)
    builder.position_at_end(end)


def emit_module(kernel: Kernel, lanes: int) -> Any:
    """Returns an LLVM module whose function "handler" is the kernel's FFI entry point."""
    module = ir.Module()
    worker = _emit_worker(module, kernel, lanes)

    task = begin_function(module, "task", _VOID, lanes)
    state.builder.call(worker, task.args)
    _release(task.args[0])
    state.builder.ret_void()

    (frame,) = begin_function(module, "handler", POINTER, lanes).args
    _answer_metadata_query(frame)
    job = _create_job(frame, kernel)
    _schedule_tasks(frame, task, job, kernel.chunk_count)
    state.builder.call(worker, [job])
    _wait_for_chunks(job, kernel.chunk_count)
    kernel.finish(_load_buffers(job, kernel))
    _release(job)
    state.builder.ret(POINTER(None))
    return module
