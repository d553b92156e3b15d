"""A process in which the fused engine on the CPU is Triton's, interpreted with memory checks.

The interpreter runs a program as one thread, one program after another, without bounds checks.
`MemoryChecker` fails a launch that a GPU would run differently.
"""

import os
from collections import defaultdict, deque
from itertools import chain
from types import SimpleNamespace

import numpy as np
import torch


class MemoryChecker:
    """Finds races between threads or programs, and accesses outside a launch's tensors."""

    def __init__(self):
        # Buffers and traces are accessed by address, through the latest tables.
        self.traces = deque(maxlen=2)  # A backward pass makes two.
        self.buffers = set()

    def begin(self, tensors):
        spans = (
            {span for table in self.traces for span in table} | self.buffers | _get_spans(tensors)
        )
        self.spans = np.array(sorted(spans), np.uint64)
        self.programs, self.recent = [], defaultdict(list)

    def start_program(self):
        self.barrier()
        self.programs.append(defaultdict(list))

    def record_access(self, kind, pointers, mask):
        addresses = pointers.data
        self.recent[kind].append(addresses[np.broadcast_to(mask.data, addresses.shape)])

    def barrier(self):
        if not self.recent:
            return
        read, written, atomic = (_concatenate(self.recent[kind]) for kind in _KINDS)
        distinct = np.unique(written)
        assert len(distinct) == len(written), "written twice between barriers"
        changed = np.concatenate([distinct, atomic])
        assert not np.isin(read, changed).any(), "read and written between barriers"
        for kind, addresses in zip(_KINDS, (read, written, atomic), strict=True):
            self.programs[-1][kind].append(addresses)
        self.recent = defaultdict(list)

    def end(self):
        self.barrier()
        accessed = [
            np.unique(_concatenate([a for k in _KINDS for a in p[k]])) for p in self.programs
        ]
        addresses, n_programs = np.unique(_concatenate(accessed), return_counts=True)
        written = _concatenate([array for program in self.programs for array in program["written"]])
        assert not np.isin(addresses[n_programs > 1], written).any(), "shared between programs"
        span = np.searchsorted(self.spans[:, 0], addresses, "right") - 1
        ends = np.maximum.accumulate(self.spans[:, 1])
        assert ((span >= 0) & (addresses < ends[span])).all(), "out of bounds"


_KINDS = ("read", "written", "atomic")


def _get_spans(tensors):
    return {(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors}


def _concatenate(arrays):
    return np.concatenate([np.empty(0, np.uint64), *arrays])


def _add_pre_hook(owner, name, action):
    original = getattr(owner, name)

    def hooked(*arguments, **keywords):
        action(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, hooked)


def _install_checker(interpreter):
    from pinglab.backends.torch.fused import interface
    from pinglab.backends.torch.fused.gpu import table

    checker, builder = MemoryChecker(), interpreter.interpreter_builder
    record = checker.record_access
    for name, hook in {
        "set_grid_idx": lambda *_: checker.start_program(),
        "create_barrier": checker.barrier,
        "create_masked_load": lambda pointers, mask, *_: record("read", pointers, mask),
        "create_masked_store": lambda pointers, _, mask, *__: record("written", pointers, mask),
        "create_atomic_rmw": lambda _, pointers, __, mask, *___: record("atomic", pointers, mask),
    }.items():
        _add_pre_hook(builder, name, hook)

    def record_traces(traces):
        checker.traces.append(_get_spans(dict(traces).values()))

    def record_buffers(buffers):
        checker.buffers = _get_spans(buffers.values())

    _add_pre_hook(interface, "_build_probe_table", record_traces)
    _add_pre_hook(table, "_get_addresses", record_buffers)
    run = interpreter.GridExecutor.__call__

    def run_checked(executor, *arguments, **keywords):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        # Sparse patterns are accessed by address too.
        for by_stream in table._UPLOADED_GROUPINGS.values():
            tensors += chain.from_iterable(by_stream.values())
        checker.begin(tensors)
        run(executor, *arguments, **keywords)
        checker.end()

    interpreter.GridExecutor.__call__ = run_checked


def _patch_language_once(interpreter):
    """The interpreter rewrites `triton.language` at every call, which takes most of its time."""
    patch, seen = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in seen:
            seen.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    # Its check for 32-bit overflow computes much and, outside debug mode, reports nothing.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def _patch_boolean_splats(interpreter):
    """Triton 3.9's interpreter broadcasts a scalar comparison as integers, then refuses the mask.

    The comparison's handle holds booleans, but keeps the type of what was compared.
    """
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_booleans(kind, scalar):
        if scalar.data.dtype == np.bool_:
            scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
        return splat(kind, scalar)

    builder.create_splat = splat_booleans


def start():
    """Call this in a new process, before anything imports Triton."""
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    from pinglab.backends.torch import devices
    from pinglab.backends.torch.fused import self_test

    torch.set_num_threads(1)
    # New tensors are filled with NaN, so that reading one before writing it shows.
    torch.use_deterministic_algorithms(True)
    _patch_language_once(interpreter)
    _patch_boolean_splats(interpreter)
    _install_checker(interpreter)
    devices.TRITON_DEVICE_TYPES.add("cpu")
    # The self-test is tested separately.
    self_test._passed.update((torch.device("cpu"), dtype) for dtype in self_test.TOLERANCES)
