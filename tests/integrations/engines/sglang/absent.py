"""Wheels of GPU code that are not installed. Their names can be imported, and a call goes to a stand-in."""

import importlib.abc
import importlib.machinery
import sys
import types

WHEELS = ("sgl_kernel", "deep_gemm", "flash_mla", "sgl_fa3")  # SGLang's own builds, which take its own torch


class Absent(types.ModuleType):
    """A wheel, or a name in one. Calling it says what needs a stand-in."""

    __path__ = ()

    def __init__(self, name, stand_ins):
        super().__init__(name)
        self._stand_ins = stand_ins

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}", self._stand_ins)

    def __call__(self, *arguments, **keywords):
        return getattr(self._stand_ins, self.__name__.rpartition(".")[2])(*arguments, **keywords)

    def __or__(self, other):
        return object

    __ror__ = __or__

    def __mro_entries__(self, bases):
        return ()


def stand_in(stand_ins, *wheels):
    """`stand_ins` is a module, with a function for each name that is called."""

    class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            return importlib.machinery.ModuleSpec(name, self) if name.partition(".")[0] in wheels else None

        def create_module(self, spec):
            return Absent(spec.name, stand_ins)

        def exec_module(self, module):
            pass

    sys.meta_path.insert(0, Finder())
