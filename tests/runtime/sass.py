"""Reading a kernel's machine code."""

import re
import subprocess
import tempfile

import triton

GLOBAL_ACCESS_OR_EXIT = r"\b(LDG\w*|STG|LD|ST|ATOMG?|REDG?|UBLK\w+|UTMALDG|UTMASTG|EXIT)\b.*"


def dump(cubin, option):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def sass_of(cubin):
    return dump(cubin, "-sass")


def assert_waits_first(pdl, sass):
    """A dependent launch starts while the kernel before it runs. Until `griddepcontrol.wait` it may not touch global
    memory, nor exit, since the next kernel's wait covers the earlier ones only through this one.
    """
    before, wait, _ = sass.partition("ACQBULK")
    assert bool(wait) == pdl
    assert not pdl or not re.search(GLOBAL_ACCESS_OR_EXIT, before), re.search(GLOBAL_ACCESS_OR_EXIT, before)
