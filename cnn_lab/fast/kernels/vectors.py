"""The language of the kernels: Python that is run once, to write down LLVM vector code.

Arithmetic on a `Value` records an instruction. `loop` records a loop, whereas Python's own loops
unroll, so a list of values is a set of registers. Shapes are constants, except for the batch.
"""

import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from cnn_lab.system import hardware

AVX512, NEON = (hardware.vector_set() == name for name in ("AVX512", "NEON"))
BF16 = hardware.native_bf16()
LANES = 16 if AVX512 else 4 if NEON else 8
ELEMENTS = {torch.float32: "float", torch.bfloat16: "i16", torch.int32: "i32", torch.uint8: "i8"}


def vector(element: str, lanes: int = LANES) -> str:
    return f"<{lanes} x {element}>"


FLOATS, WORDS, HALVES, MASK = (vector(element) for element in ("float", "i32", "i16", "i1"))


@dataclass
class Program:
    """The kernel being written down."""

    declarations: set[str] = field(default_factory=set)
    cells: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    scratch_bytes: int = 0


program = Program()


def emit(kind: str, instruction: str) -> "Value":
    name = f"%v{len(program.lines)}"
    program.lines.append(instruction if kind == "void" else f"{name} = {instruction}")
    return Value(kind, name)


def call(kind: str, function: str, *arguments: "Value") -> "Value":
    program.declarations.add(f"declare {kind} @{function}({', '.join(a.kind for a in arguments)})")
    return emit(kind, f"call {kind} @{function}({', '.join(map(str, arguments))})")


def typed(value: Any, kind: str) -> "Value":
    """A Python number as a constant of this kind; a `Value` as it is."""
    if isinstance(value, Value):
        return value
    if kind == FLOATS:  # LLVM spells a float as the bits of the equal double
        (rounded,) = struct.unpack("f", struct.pack("f", value))
        return Value(kind, f"splat (float 0x{struct.pack('>d', rounded).hex()})")
    return Value(kind, f"splat (i32 {value})" if kind == WORDS else str(value))


def _operator(on_floats: str, on_integers: str, neutral: Any = None, swap: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> Any:
        if not isinstance(other, Value):  # folding these prunes the Fourier transforms
            if other == neutral:
                return self
            if other == 0 and on_integers == "mul":
                return 0
        a, b = (typed(other, self.kind), self) if swap else (self, typed(other, self.kind))
        name = on_floats if self.kind == FLOATS else on_integers
        fused = " contract nsz" if self.kind == FLOATS and "cmp" not in name else ""
        return emit(MASK if "cmp" in name else self.kind, f"{name}{fused} {a}, {b.name}")

    return apply


class Value:
    """An index, or a vector of floats, of 32-bit words or of truths."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name = kind, name

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A Value is known only when the kernel runs. Choose with `where`.")

    __add__ = __radd__ = _operator("fadd", "add", neutral=0)
    __mul__ = __rmul__ = _operator("fmul", "mul", neutral=1)
    __sub__, __rsub__ = _operator("fsub", "sub", neutral=0), _operator("fsub", "sub", swap=True)
    __rtruediv__, __floordiv__ = _operator("fdiv", "", swap=True), _operator("", "sdiv", neutral=1)
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __gt__, __lt__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp olt", "icmp slt")
    equals, not_below = _operator("fcmp oeq", "icmp eq"), _operator("fcmp uge", "icmp sge")

    def __neg__(self) -> "Value":
        return emit(FLOATS, f"fneg {self}")

    def to(self, kind: str, how: str = "bitcast") -> "Value":
        return emit(kind, f"{how} {self} to {kind}")


def where(condition: Value, yes: Any, no: Any, kind: str = FLOATS) -> Value:
    return emit(kind, f"select {condition}, {typed(yes, kind)}, {typed(no, kind)}")


def clamp(index: Any, low: Any, high: Any) -> Value:
    """An index within bounds; `low` wins where they cross."""
    below = call("i64", "llvm.smin.i64", typed(index, "i64"), typed(high, "i64"))
    return call("i64", "llvm.smax.i64", below, typed(low, "i64"))


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """The chosen lanes of `a` followed by `b`."""
    kind = vector(a.kind.split()[-1].rstrip(">"), len(lanes))
    order = ", ".join(f"i32 {lane}" for lane in lanes)
    return emit(kind, f"shufflevector {a}, {b}, {vector('i32', len(lanes))} <{order}>")


def broadcast(scalar: Value) -> Value:
    kind = vector(scalar.kind)
    first = emit(kind, f"insertelement {kind} poison, {scalar}, i32 0")
    return shuffle(first, first, [0] * LANES)


def words(index: Any) -> Value:
    """An index in every lane."""
    return broadcast(typed(index, "i64").to("i32", "trunc"))


def _narrow(x: Value) -> Value:
    """Floats rounded to the bits of bf16."""
    if BF16:
        return x.to(vector("bfloat"), "fptrunc").to(HALVES)
    bits = x.to(WORDS)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return where(x.equals(x), rounded, 0x7FC0, WORDS).to(HALVES, "trunc")


def _widen(x: Value) -> Value:
    if BF16:  # said this way, LLVM drops it before a `_narrow`
        return x.to(vector("bfloat")).to(FLOATS, "fpext")
    return (x.to(WORDS, "zext") << 16).to(FLOATS)


def pair(low: Any, high: Any) -> Value:
    """Words of two bf16 each, which is what the CPU's bf16 instruction multiplies."""
    order = [lane + half for lane in range(LANES) for half in (0, LANES)]
    return shuffle(_narrow(typed(low, FLOATS)), _narrow(typed(high, FLOATS)), order).to(WORDS)


def multiply_add(total: Value, a: Value, b: Value) -> Value:
    """total + a·b, where the product of two pairs is their dot product."""
    if a.kind == FLOATS:
        return total + a * b
    halves = vector("bfloat", 2 * LANES)
    return call(FLOATS, "llvm.x86.avx512bf16.dpbf16ps.512", total, a.to(halves), b.to(halves))


class Cell:
    """A variable that changes inside a `loop`."""

    def __init__(self, value: Any = 0, kind: str = FLOATS) -> None:
        self.kind, self.name = kind, f"%c{len(program.cells)}"
        program.cells.append(f"{self.name} = alloca {kind}")
        self.value = value

    @property
    def value(self) -> Value:
        return emit(self.kind, f"load {self.kind}, ptr {self.name}")

    @value.setter
    def value(self, value: Any) -> None:
        emit("void", f"store {typed(value, self.kind)}, ptr {self.name}")


def loop(stop: Any, step: int = 1, start: Any = 0) -> Iterator[Any]:
    """Like `range`, but the body is written down once and repeats when the kernel runs."""
    counter, label = Cell(start, "i64"), f"l{len(program.lines)}"
    program.lines += [f"br label %{label}", f"{label}:"]
    index = counter.value
    more = emit("i1", f"icmp slt {index}, {typed(stop, 'i64').name}")
    program.lines += [f"br {more}, label %{label}.body, label %{label}.end", f"{label}.body:"]
    yield index
    counter.value = index + step
    program.lines += [f"br label %{label}", f"{label}.end:"]


def grid(*stops: Any) -> Iterator[tuple[Any, ...]]:
    """Nested loops, of which the last steps through channels a vector at a time."""
    for index in loop(stops[0], 1 if stops[1:] else LANES):
        for rest in grid(*stops[1:]) if stops[1:] else [()]:
            yield index, *rest


def runs(count: int, most: int, step: int = 1) -> Iterator[list[Any]]:
    """`range(0, count, step)` in nearly equal runs of up to `most`: a loop, then the remainder."""
    items = math.ceil(count / step)
    size = math.ceil(items / math.ceil(items / most))
    whole = items // size * size * step
    for first in loop(whole, size * step):
        yield [first + offset * step for offset in range(size)]
    if whole < count:
        yield list(range(whole, count, step))


THREAD, THREADS, UNALIGNED = Value("i64", "%thread"), Value("i64", "%threads"), Value("i32", "1")
LANE_NUMBERS = Value(WORDS, f"<{', '.join(f'i32 {lane}' for lane in range(LANES))}>")


def share(count: Any) -> Iterator[Any]:
    """This thread's part of a loop. The parts are fixed, so that sums repeat bit for bit."""
    return loop((THREAD + 1) * count // THREADS, start=THREAD * count // THREADS)


def claim(count: Any) -> Iterator[Any]:
    """As `share`, but each part goes to the first free thread, so a slow core holds nobody up.

    It suits a kernel's one outer loop, if the parts add nothing together.
    """
    label = f"l{len(program.lines)}"
    program.lines += [f"br label %{label}", f"{label}:"]
    claimed = emit("ptr", "getelementptr i64, ptr %call, i64 3")
    index = emit("i64", f"atomicrmw add {claimed}, i64 1 monotonic")
    more = emit("i1", f"icmp slt {index}, {typed(count, 'i64').name}")
    program.lines += [f"br {more}, label %{label}.body, label %{label}.end", f"{label}.body:"]
    yield index
    program.lines += [f"br label %{label}", f"{label}.end:"]


@dataclass
class Array:
    """A tensor inside a kernel. An index reads or writes a vector along the last dimension."""

    pointer: Value
    dtype: torch.dtype
    shape: Sequence[Any]
    strides: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.element = ELEMENTS[self.dtype]
        self.suffix = f"v{LANES}{self.element.replace('float', 'f32')}.p0"
        self.strides = self.strides or [
            math.prod(self.shape[after + 1 :]) for after in range(len(self.shape))
        ]

    def _address(self, index: Sequence[Any]) -> Value:
        address = self.pointer
        for at, stride in zip(index, self.strides, strict=False):
            offset = typed(at, "i64")
            address = emit("ptr", f"getelementptr [{stride} x {self.element}], {address}, {offset}")
        return address

    def at(self, *index: Any) -> "Array":
        rank = len(index)
        return Array(self._address(index), self.dtype, self.shape[rank:], self.strides[rank:])

    def moved(self, *index: Any) -> "Array":
        return replace(self, pointer=self._address(index))

    def crop(self, y: Any, x: Any, size: Sequence[int]) -> "Array":
        return replace(self.moved(y, x), shape=(*size, self.shape[2]))

    def rows(self) -> "Array":
        """A map with the pixels and channels of each row as one dimension."""
        height, width, channels = self.shape
        return replace(self, shape=(height, width * channels), strides=(self.strides[0], 1))

    def mask(self, first: Any) -> Value | None:
        if self.shape[-1] % LANES == 0:
            return None
        return words(self.shape[-1] - first) > LANE_NUMBERS

    def __getitem__(self, index: Any) -> Value:
        """Lanes past the end read as zero. bf16 and bytes read as floats."""
        x = self.load(index)
        if self.dtype == torch.uint8:
            return x.to(FLOATS, "uitofp")
        return _widen(x) if self.dtype == torch.bfloat16 else x

    def load(self, index: Any) -> Value:
        """A vector in the type in which it is stored."""
        index = index if isinstance(index, tuple) else (index,)
        address, kind, mask = self._address(index), vector(self.element), self.mask(index[-1])
        if mask is not None:
            zeros = Value(kind, "zeroinitializer")
            return call(kind, f"llvm.masked.load.{self.suffix}", address, UNALIGNED, mask, zeros)
        return emit(kind, f"load {kind}, {address}, align 1")

    def __setitem__(self, index: Any, value: Any) -> None:
        index = index if isinstance(index, tuple) else (index,)
        address, x = self._address(index), typed(value, FLOATS)
        if self.dtype == torch.bfloat16:
            x = _narrow(x)
        elif self.dtype == torch.uint8:
            x = x.to(vector("i8"), "trunc")
        if (mask := self.mask(index[-1])) is not None:
            call("void", f"llvm.masked.store.{self.suffix}", x, address, UNALIGNED, mask)
        else:
            emit("void", f"store {x}, {address}, align 1")

    def spread(self, *index: Any) -> Value:
        """One float or word in every lane; from bf16, the pair that starts there."""
        element = "float" if self.dtype == torch.float32 else "i32"
        return broadcast(emit(element, f"load {element}, {self._address(index)}, align 1"))

    def number(self, *index: Any) -> Value:
        """One word, to be used as an index."""
        return emit("i32", f"load i32, {self._address(index)}").to("i64", "sext")

    def gather(self, offsets: Value) -> Value:
        """The words that start at these byte offsets."""
        pointers = emit(vector("ptr"), f"getelementptr i8, {self.pointer}, {offsets}")
        every_lane, unused = Value(MASK, "splat (i1 true)"), Value(WORDS, "poison")
        name = f"llvm.masked.gather.v{LANES}i32.v{LANES}p0"
        return call(WORDS, name, pointers, UNALIGNED, every_lane, unused)

    def prefetch(self, *index: Any) -> None:
        flags = (typed(flag, "i32") for flag in (0, 2, 1))  # to read, into level 2, as data
        call("void", "llvm.prefetch.p0", self._address(index), *flags)

    def clear(self) -> None:
        flat = self.rows() if len(self.shape) == 3 else self
        for index in grid(*flat.shape):
            flat[index] = 0


def scratch(dtype: torch.dtype, *shape: int) -> Array:
    """Uninitialised memory of this thread's own."""
    pointer = emit("ptr", f"getelementptr i8, ptr %scratch, i64 {program.scratch_bytes}")
    program.scratch_bytes += math.ceil(math.prod(shape) * dtype.itemsize / 64) * 64
    return Array(pointer, dtype, shape)


def zeros(dtype: torch.dtype, *shape: int) -> Array:
    array = scratch(dtype, *shape)
    array.clear()
    return array
