"""Python values that emit LLVM IR for float32 vector code.

Python's own loops unroll, and `for i in loop(n)` emits a loop. Indices and offsets count floats.
"""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from llvmlite import ir

F32, I32, I64, POINTER = ir.FloatType(), ir.IntType(32), ir.IntType(64), ir.PointerType()
_HUGE_PAGE_BYTES = 2**21


class _State(threading.local):
    builder: Any
    vector: Any


state = _State()


def begin_function(module: Any, name: str, result_type: Any, lanes: int) -> Any:
    """Starts a function of one pointer, to which the code that follows is added."""
    function = ir.Function(module, ir.FunctionType(result_type, [POINTER]), name)
    state.builder, state.vector = (
        ir.IRBuilder(function.append_basic_block()),
        ir.VectorType(F32, lanes),
    )
    body = function.append_basic_block()  # The entry block holds the variables.
    state.builder.branch(body)
    state.builder.position_at_end(body)
    return function


def call_function(name: str, result_type: Any, *arguments: Any) -> Any:
    """Calls an LLVM intrinsic, or a function of the C library."""
    module = state.builder.module
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return state.builder.call(function, arguments)


def to_ir(value: Any) -> Any:
    """An int is an index, and a float is a vector."""
    if isinstance(value, Value):
        return value.ir
    return I64(value) if isinstance(value, int) else state.vector([value] * state.vector.count)


def _make_operator(on_vectors: str, on_indices: str, swap: bool = False) -> Callable[..., Value]:
    def apply(self: Value, other: Any) -> Value:
        is_vector = self.ir.type != I64
        pair = self.ir, to_ir(float(other) if is_vector and isinstance(other, int) else other)
        pair = pair[::-1] if swap else pair
        if is_vector:
            return Value(getattr(state.builder, on_vectors)(*pair, flags=("contract",)))
        return Value(getattr(state.builder, on_indices)(*pair))

    return apply


class Value:
    """A non-negative index, or a vector of floats."""

    def __init__(self, value: Any) -> None:
        self.ir = value

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__, __rsub__ = _make_operator("fsub", "sub"), _make_operator("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _make_operator("fdiv", ""), _make_operator("fdiv", "", swap=True)
    __floordiv__, __mod__ = _make_operator("", "udiv"), _make_operator("", "urem")

    def where_positive(self, test: Value) -> Value:
        """Zero where `test` ≤ 0. A NaN in `test` passes, so that divergence stays visible."""
        is_off = state.builder.fcmp_ordered("<=", test.ir, to_ir(0.0))
        return Value(state.builder.select(is_off, to_ir(0.0), self.ir))

    def sqrt(self) -> Value:
        return Value(call_function(f"llvm.sqrt.v{state.vector.count}f32", state.vector, self.ir))


Index = Value | int


def minimum(first: Index, second: Index) -> Value:
    return Value(call_function("llvm.smin.i64", I64, to_ir(first), to_ir(second)))


def _broadcast(scalar: Any) -> Value:
    vector = state.builder.insert_element(state.vector(None), scalar, I32(0))
    zeros = ir.VectorType(I32, state.vector.count)(None)
    return Value(state.builder.shuffle_vector(vector, vector, zeros))


def to_vector(index: Index) -> Value:
    return _broadcast(state.builder.sitofp(to_ir(index), F32))


class Pointer:
    """A pointer to floats. `p[i]` is the vector that starts at float i."""

    def __init__(self, pointer: Any) -> None:
        self.ir = pointer

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(state.builder.gep(self.ir, [to_ir(offset)], source_etype=F32))

    def __getitem__(self, offset: Index) -> Value:
        return Value(state.builder.load((self + offset).ir, typ=state.vector, align=4))

    def __setitem__(self, offset: Index, value: Value | float) -> None:
        state.builder.store(to_ir(value), (self + offset).ir, align=4)

    def broadcast(self, offset: Index) -> Value:
        """Returns a vector with one float in every lane."""
        return _broadcast(state.builder.load((self + offset).ir, typ=F32))

    def copy_float(self, offset: Index, source: Pointer) -> None:
        state.builder.store(state.builder.load(source.ir, typ=F32), (self + offset).ir)

    def load_int32(self) -> Value:
        return Value(state.builder.sext(state.builder.load(self.ir, typ=I32), I64))

    def request_huge_pages(self, length: Index) -> None:
        """Advises Linux to use huge pages for `length` floats. Unmapped margins do no harm."""
        start = Value(state.builder.ptrtoint(self.ir, I64))
        first_page = start // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
        byte_count = start + 4 * length + _HUGE_PAGE_BYTES - first_page
        call_function("madvise", I32, first_page.ir, byte_count.ir, I32(mmap.MADV_HUGEPAGE))

    def prefetch(self, offset: Index) -> None:
        """Requests a cache line for reading, into L2. The address need not be valid."""
        call_function("llvm.prefetch.p0", ir.VoidType(), (self + offset).ir, I32(0), I32(2), I32(1))


class Variable:
    """A value that a loop carries. LLVM keeps it in a register."""

    def __init__(self, value: Any) -> None:
        with state.builder.goto_entry_block():
            self._slot = state.builder.alloca(to_ir(value).type)
        self.set(value)

    def get(self) -> Value:
        return Value(state.builder.load(self._slot))

    def set(self, value: Any) -> None:
        state.builder.store(to_ir(value), self._slot)

    def add(self, value: Any) -> None:
        self.set(self.get() + value)


def _is_less(first: Index, second: Index) -> Any:
    return state.builder.icmp_signed("<", to_ir(first), to_ir(second))


def loop(stop: Index, step: int = 1, start: Index = 0) -> Iterator[Any]:
    if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + step:
        yield start
        return
    builder, index = state.builder, Variable(start)
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(_is_less(start, stop), body, after)
    builder.position_at_end(body)
    yield index.get()
    index.add(step)
    builder.cbranch(_is_less(index.get(), stop), body, after)
    builder.position_at_end(after)


@contextlib.contextmanager
def if_all_less(pairs: Sequence[tuple[Index, Index]]) -> Iterator[None]:
    with contextlib.ExitStack() as exit_stack:
        for first, second in pairs:
            exit_stack.enter_context(state.builder.if_then(_is_less(first, second)))
        yield
