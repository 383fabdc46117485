"""Runs Triton kernels in Triton's interpreter, and repairs it: it gets arithmetic on bf16 and e4m3 silently wrong."""

import functools
import types
from dataclasses import replace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from keysieve.formats import e4m3
from keysieve.runtime import pdl

# Types that the interpreter holds as raw bits.
RAW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


SCALARS = {"i32": np.int32, "i64": np.int64, "fp32": np.float32}


def run(kernel, grid, words):
    """Rebuilds a `TritonKernel`'s arguments from its packed words, and checks what it was promised of them."""
    constants, multiples = dict(kernel.constants), dict(kernel.multiples)

    def argument(path, kind):
        if isinstance(kind, tuple):
            return tuple(argument((*path, index), one) for index, one in enumerate(kind))
        if path in constants:
            return constants[path]
        value, dtype = np.frombuffer(next(words), SCALARS.get(kind, np.uint64), 1).copy(), tl.str_to_ty(kind, None)
        assert path not in multiples or int(value[0]) % multiples[path] == 0, (kernel.function.arg_names[path[0]], path)
        return tl.tensor(TensorHandle(value, dtype), dtype)

    kernel.function[grid](*argument((), kernel.types))


def widened(value):
    if value.dtype.scalar not in RAW:
        return value.data.astype(np.float32)
    return torch.from_numpy(value.data.copy()).view(RAW[value.dtype.scalar][0]).float().numpy()


def repair(monkeypatch):
    plain_cast = InterpreterBuilder.cast_impl

    def cast(builder, value, dtype, rounding=None):
        if dtype.scalar in RAW:
            narrow, bits = RAW[dtype.scalar]
            return TensorHandle(torch.from_numpy(widened(value)).to(narrow).view(bits).numpy(), dtype.scalar)
        if value.dtype.scalar in RAW:
            value = TensorHandle(widened(value), tl.float32)
        return plain_cast(builder, value, dtype)

    def dot(builder, a, b, total, *_):
        product = widened(a).astype(np.float64) @ widened(b).astype(np.float64)
        return TensorHandle((product + total.data).astype(np.float32), tl.float32)

    def inline_asm(builder, ptx, constraints, values, *_):
        assert ptx == e4m3.DECODE_FOUR.value
        decoded = cast(builder, TensorHandle(values[0].data, tl.float8e4nv), tl.float16)
        return types.SimpleNamespace(get_result=lambda _: decoded)

    monkeypatch.setattr(InterpreterBuilder, "create_inline_asm", inline_asm)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", cast)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)
    for instruction in ("gdc_wait", "gdc_launch_dependents"):  # kernels run one after another here
        monkeypatch.setattr(pdl, instruction, lambda: None)
    skip_needless_work(monkeypatch)


def remembered(function, key):
    """`function`, which is called once for each `key(...)` of its arguments."""
    results = {}

    def call(*arguments):
        name = key(*arguments)
        if name not in results:
            results[name] = function(*arguments)
        return results[name]

    return call


def attributes_from(kind, init, *arguments):
    blank = object.__new__(kind)
    init(blank, *arguments)
    return vars(blank)


numpy_dtype = remembered(interpreter._get_np_dtype, lambda dtype: dtype.name)
block_attributes = remembered(
    functools.partial(attributes_from, tl.block_type, tl.block_type.__init__),
    lambda element, shape: (element.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]),
)
tensor_attributes = remembered(
    functools.partial(attributes_from, tl.tensor, tl.tensor.__init__, None), lambda kind: kind.name
)


def init_block_type(self, element_ty, shape):
    vars(self).update(block_attributes(element_ty, shape))


def init_tensor(self, handle, type):
    vars(self).update(tensor_attributes(type), handle=handle)


def skip_needless_work(monkeypatch):
    # Outside debug mode the interpreter computes an overflow check for each integer operation, and then ignores it.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))

    # Every operation builds the types of its operands and result again, and with them a table of numpy's dtypes.
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    monkeypatch.setattr(tl.block_type, "__init__", init_block_type)
    monkeypatch.setattr(tl.tensor, "__init__", init_tensor)

    # It also patches Triton's language again on every call of a device function. Once a module and launch will do.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(executor, *arguments, **keywords):
        patched.clear()
        return launch(executor, *arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
