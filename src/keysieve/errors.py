"""The errors that tell a valid call from a wrong one."""


class Unsupported(Exception):
    """A valid call that no kernel serves, such as one beyond a stated limit. Nothing was launched or written.

    A caller that has another implementation may fall back on it. Any other error means that the call itself is wrong.
    """


class UnsupportedValue(Unsupported, ValueError):
    """A size, layout, option or device that is not served."""


class UnsupportedType(Unsupported, TypeError):
    """A dtype or class that is not served."""


class CompileError(RuntimeError):
    """A kernel could not be compiled or loaded. A call loads all of its kernels before it launches any."""
