"""Compile a kernel for the shapes it is called with, cache it, and run it on torch's threads."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from cnn_lab.fast.kernels import store, vectors
from cnn_lab.fast.kernels.memory import scratch_address
from cnn_lab.fast.kernels.threads import PARAMETERS, run_on_threads
from cnn_lab.fast.kernels.vectors import ELEMENTS, Array, Value, emit
from cnn_lab.system import hardware
from cnn_lab.system.errors import UserError

# Every OpenMP thread enters here. If the team is smaller than asked for, each does several parts.
# The call is an array of integers: parts, scratch memory, a flag that the kernel sets if it
# refuses the shapes, the count of claimed parts, then two for each argument.
_TEMPLATE = """
define void @kernel({parameters}) nounwind "min-legal-vector-width"="512" {{
entry:
  {0}
  %threads = load i64, ptr %call
  %memory.at = getelementptr i64, ptr %call, i64 1
  %memory = load ptr, ptr %memory.at
  %member = call i32 @omp_get_thread_num()
  %team = call i32 @omp_get_num_threads()
  br label %work
work:
  %part = phi i32 [%member, %entry], [%next, %done]
  %thread = zext i32 %part to i64
  %scratch = getelementptr [{scratch_bytes} x i8], ptr %memory, i64 %thread
  {1}
  br label %done
done:
  %next = add i32 %part, %team
  %parts = trunc i64 %threads to i32
  %more = icmp slt i32 %next, %parts
  br i1 %more, label %work, label %exit
refuse:
  %refused = getelementptr i64, ptr %call, i64 2
  store i64 1, ptr %refused
  br label %exit
exit:
  ret void
}}
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
{2}
"""
_compiling = threading.Lock()


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Positional arguments are contiguous tensors, integers or None; keywords are constants."""
    compiled: dict[Any, tuple[ctypes.c_void_p, int]] = {}

    @functools.wraps(body)
    def run(*arguments: Tensor | int | None, **constants: Any) -> None:
        if torch.is_grad_enabled():  # as in a backward pass with create_graph
            raise UserError("Second derivatives need trainer.fast_kernels=false.")
        threads = torch.get_num_threads()
        call = [threads, 0, 0, 0]
        forms: list[Any] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                if not (
                    argument.is_cpu and argument.is_contiguous() and argument.dtype in ELEMENTS
                ):
                    raise _refusal(body, arguments)
                call += argument.data_ptr(), (shape := argument.shape)[0]
                # Only a lone first dimension is a constant: any other may be the batch.
                forms.append((argument.dtype, len(shape), *(shape[1:] or shape)))
            else:
                call += 0, argument or 0
                forms.append(None if argument is None else ())
        key = (*forms, *constants.items())
        if key not in compiled:
            with _compiling:
                source, scratch_bytes = _trace(body, forms, constants)
                compiled[key] = _load(source, body.__name__), scratch_bytes
        function, scratch_bytes = compiled[key]
        call[1] = scratch_address(threads * scratch_bytes)
        slots = (ctypes.c_int64 * len(call))(*call)
        run_on_threads(function, slots, threads)
        if slots[2]:
            raise _refusal(body, arguments)

    return run


def _refusal(body: Any, arguments: tuple[Any, ...]) -> ValueError:
    given = "; ".join(
        f"{each.dtype} {tuple(each.shape)} with strides {each.stride()} on {each.device}"
        for each in arguments
        if isinstance(each, Tensor)
    )
    return ValueError(
        f"The kernel {body.__module__}.{body.__name__} cannot take these tensors: {given}. "
        "Set trainer.fast_kernels=false."
    )


def _trace(body: Any, forms: list[Any], constants: dict[str, Any]) -> tuple[str, int]:
    program = vectors.program = vectors.Program()

    def read(kind: str, slot: int) -> Value:
        address = emit("ptr", f"getelementptr i64, ptr %call, i64 {slot}")
        return emit(kind, f"load {kind}, {address}")

    def argument(slot: int, form: Any) -> Array | Value | None:
        if not form:
            return None if form is None else read("i64", slot + 1)
        dtype, rank, *shape = form
        return Array(read("ptr", slot), dtype, [read("i64", slot + 1), *shape][-rank:])

    body(*(argument(4 + 2 * place, form) for place, form in enumerate(forms)), **constants)
    text = map("\n".join, (program.cells, program.lines, sorted(program.declarations)))
    source = _TEMPLATE.format(*text, parameters=PARAMETERS, scratch_bytes=program.scratch_bytes)
    return source, program.scratch_bytes


@functools.cache
def _backend() -> tuple[llvm.TargetMachine, llvm.ExecutionEngine, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name in ("omp_get_thread_num", "omp_get_num_threads"):
        llvm.add_symbol(name, ctypes.cast(getattr(hardware.openmp(), name), ctypes.c_void_p).value)
    cpu, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine, owned = (target.create_target_machine(cpu, features, jit=True) for _ in "12")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), owned)
    return machine, engine, f"{target.triple} {cpu} {features} {llvm.llvm_version_info}"


def _processor() -> tuple[str, str]:
    """LLVM's name for the CPU to compile for, and its features."""
    if vectors.NEON:  # every ARM chip gets the code that the tests have read
        return "generic", "+neon"
    features = llvm.get_host_cpu_features()
    if features.get("avx512f") and not vectors.AVX512:  # follow ATEN_CPU_CAPABILITY
        features.update({name: False for name in features if name.startswith(("avx512", "avxv"))})
    return llvm.get_host_cpu_name(), features.flatten()


@functools.cache
def _load(source: str, name: str) -> ctypes.c_void_p:
    machine, engine, identity = _backend()
    name = f"{name.strip('_')}_{hashlib.sha256((identity + source).encode()).hexdigest()[:24]}"
    if (code := store.read(name)) is None:
        code = machine.emit_object(_optimised(source.replace("@kernel", f"@{name}"), machine))
        store.write(name, code)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.c_void_p(engine.get_function_address(name))


def _optimised(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module
