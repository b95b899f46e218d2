"""Handlers that write a line as a fatal signal ends the process.

Python cannot run safely in a signal handler, and there may be no compiler, so LLVM makes them, as for numba.
"""

import ctypes
import signal
from collections.abc import Mapping
from typing import Any

_STANDARD_ERROR = 2


def _add_handler(module: Any, name: str, message: bytes) -> None:
    """In C:  if (exchange(&dying, 1)) pause();  write(2, message, n);  signal(number, SIG_DFL);  raise(number);"""
    from llvmlite import ir

    integer = ir.IntType(32)
    word = ir.IntType(64)
    handler = ir.Function(module, ir.FunctionType(ir.VoidType(), [integer]), name)
    builder = ir.IRBuilder(handler.append_basic_block())
    number = handler.args[0]

    def call(function: str, *arguments: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(module.declare_intrinsic(function, fnty=signature), arguments)

    def variable(suffix: str, value: Any) -> Any:
        made = ir.GlobalVariable(module, value.type, f"{name}_{suffix}")
        made.initializer = value
        return made

    text = variable("message", ir.ArrayType(ir.IntType(8), len(message))(bytearray(message)))
    dying = variable("dying", integer(0))
    # The threads of one product tend to fault together. The first speaks, and the others wait for the end.
    was_dying = builder.atomic_rmw("xchg", dying, integer(1), "seq_cst")
    with builder.if_then(builder.icmp_signed("!=", was_dying, integer(0))):
        call("pause")
    call("write", integer(_STANDARD_ERROR), builder.ptrtoint(text, word), word(len(message)))
    call("signal", number, word(int(signal.SIG_DFL)))
    call("raise", number)
    builder.ret_void()


def is_handled(number: int) -> bool:
    """The signal module does not know of handlers that native code has set."""
    return bool(ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(number))


def set_handler(number: int, address: int | None) -> None:
    ctypes.PYFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))(number, address)


def install(messages: Mapping[signal.Signals, str]) -> None:
    from llvmlite import binding, ir

    module = ir.Module()
    for fatal, message in messages.items():
        _add_handler(module, fatal.name, message.encode())
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    compiled = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
    compiled.finalize_object()
    for fatal in messages:
        set_handler(fatal, compiled.get_function_address(fatal.name))
    compiled.detach()  # its code must last as long as the process
