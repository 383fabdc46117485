"""Reading a kernel's machine code."""

import re
import subprocess
import tempfile

import triton

GLOBAL_ACCESS_OR_EXIT = r"\b(LDG\w*|STG|LD|ST|ATOMG?|REDG?|UBLK\w+|UTMALDG|UTMASTG|EXIT)\b.*"
# Warpgroup MMA, TMA, mbarriers' transactions, clusters, dependent launch, stmatrix and FP8.
AFTER_AMPERE = r"\b(\wGMMA|WARPGROUP|UTMA\w+|UBLK\w+|SYNCS|UCGABAR\w*|ACQBULK|PREEXIT|STSM|QMMA|\S*E4M3|\S*E5M2)"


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


def overwritten_operands(sass):
    """Instructions that write a register which a WGMMA in flight still reads as its first operand.

    ptxas can emit such, where it gives the operand and a conditional copy of it one register.
    """
    found, groups = [], [set()]
    for name, operands in re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*) ?([^;]*);", sass):
        if held := re.match(r"R\d+, R(\d+), gdesc", operands):
            groups[-1].update(range(int(held[1]), int(held[1]) + 4))
        if name == "WARPGROUP.DEPBAR.LE":
            groups = groups[-1 - int(operands.split(",")[1], 16) :]
        elif "GMMA" in name:
            groups += [set()] * ("gsb0" in operands)
        elif written := re.match(r"(?:P\w+, )?R(\d+),", operands):
            is_two = re.search(r"\.64|WIDE|CS2R|16\.M\w*88\.2", name)
            count = 4 if re.search(r"\.128|16\.M\w*88\.4", name) else 2 if is_two else 1
            if any(group.intersection(range(int(written[1]), int(written[1]) + count)) for group in groups):
                found.append(f"{name} {operands}")
    return found
