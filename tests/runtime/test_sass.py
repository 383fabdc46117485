"""The checks on SASS notice what they are for."""

from tests.runtime.sass import overwritten_operands


def test_an_overwritten_operand_is_noticed():
    mma, move, wait = (
        "HGMMA.64x64x16 R24, R68, gdesc[UR16], R24, gsb0",
        "@!P0 MOV R70, R17",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    )
    early, late = ("".join(f"/*0010*/ {one} ;\n" for one in order) for order in ((mma, move, wait), (mma, wait, move)))
    assert (len(overwritten_operands(early)), overwritten_operands(late)) == (1, [])
