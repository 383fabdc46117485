"""A GPU's features and limits, which are all that a back end or a plan may know of it."""

import contextlib
import re
import threading
from collections.abc import Iterator
from typing import Literal, NamedTuple

from keysieve.errors import UnsupportedValue

PORTABLE_VARIABLE = "KEYSIEVE_PORTABLE"
MAX_SPLITS = 65535  # a grid's second axis

Feature = Literal["WGMMA", "TMA", "clusters", "PDL", "FP8"]
SMALL_CLUSTERS = (2, 3, 4, 5, 6)  # a GPC holds as many of 8 CTAs as of 7
LEAST_SHARED_BYTES, HOPPER_SHARED_BYTES = 99 << 10, 227 << 10
AMPERE, ADA = (8, 0), (8, 9)
_RESERVED_SHARED_BYTES = 1 << 10  # by the driver, for each CTA


class Architecture(NamedTuple):
    """`shared_bytes` is the most for one CTA. `multiprocessors` and `l2_bytes` are those of a typical card.

    The kernels that serve every GPU take advantage of a feature only once it is `verified`: once the code that they
    then have for this architecture has passed the GPU tests and the soak.
    """

    features: tuple[Feature, ...]
    shared_bytes: int
    multiprocessors: int
    l2_bytes: int
    verified: tuple[Feature, ...] = ()


_BLACKWELL: tuple[Feature, ...] = ("TMA", "clusters", "PDL", "FP8")
_HOPPER: tuple[Feature, ...] = ("WGMMA", *_BLACKWELL)
ARCHITECTURES = {  # a capability that is not listed is taken for the one before it
    AMPERE: Architecture((), 163 << 10, 108, 40 << 20),  # A100
    (8, 6): Architecture((), LEAST_SHARED_BYTES, 84, 6 << 20),  # A40
    ADA: Architecture(("FP8",), LEAST_SHARED_BYTES, 142, 96 << 20, ("FP8",)),  # L40S
    (9, 0): Architecture(_HOPPER, HOPPER_SHARED_BYTES, 132, 50 << 20, _HOPPER),  # H100 SXM
    (10, 0): Architecture(_BLACKWELL, HOPPER_SHARED_BYTES, 148, 126 << 20),  # B200
    (12, 0): Architecture(_BLACKWELL, LEAST_SHARED_BYTES, 170, 96 << 20, ("FP8",)),  # RTX 5090, with Ada's MMAs
}


def _arch(capability: tuple[int, int]) -> str:
    return "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)


class Needs(NamedTuple):
    """What a back end's kernels cannot run without."""

    features: tuple[Feature, ...] = ()
    shared_bytes: int = LEAST_SHARED_BYTES


ANY_GPU = Needs()


class Gpu(NamedTuple):
    """With `portable`, it offers only what every GPU has, and runs code that was built for sm_80.

    With `runs_on`, these are another card's facts, and its code runs on a GPU of that capability.

    A cluster lies within one GPC, so only the driver knows how many run at once with an SM for each CTA. The defaults
    are an H100 SXM's.
    """

    capability: tuple[int, int]
    multiprocessors: int
    portable: bool = False
    clusters_of_8: int = 15
    clusters_of_16: int = 7
    small_clusters: tuple[int, ...] = (66, 39, 30, 22, 17)  # of each of SMALL_CLUSTERS
    l2_bytes: int = 50 << 20
    runs_on: tuple[int, int] | None = None

    @classmethod
    def named(cls, name: str) -> "Gpu":
        """A typical card of an architecture such as "sm_80"."""
        if not isinstance(name, str):
            raise TypeError(f"gpu is a {type(name).__name__}; it takes an architecture's name, such as 'sm_80'")
        if not (found := re.fullmatch(r"sm_([0-9]{1,2})([0-9])[af]?", name)):
            raise ValueError(f"gpu is {name!r}; it takes an architecture's name, such as 'sm_80'")
        gpu = cls((int(found[1]), int(found[2])), 0)
        if gpu.capability < min(ARCHITECTURES):
            raise UnsupportedValue(f"gpu is {name!r}; keysieve takes NVIDIA GPUs of sm_80 or later")
        return gpu._replace(multiprocessors=gpu.architecture.multiprocessors, l2_bytes=gpu.architecture.l2_bytes)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self.capability) or ARCHITECTURES[max(filter(self.capability.__gt__, ARCHITECTURES))]

    @property
    def arch(self) -> str:
        return _arch(self.capability)

    @property
    def target(self) -> str:
        """The compiler's: an architecture, or as in "sm_80:sm_90a", that of the PTX and that of the machine code."""
        if not (self.portable or self.runs_on):
            return self.arch
        code, machine = AMPERE if self.portable else min(self.capability, ADA), self.runs_on or self.capability
        return _arch(code) if code == machine else f"{_arch(code)}:{_arch(machine)}"

    def describe(self) -> str:
        code = f", built for {self.target.partition(':')[0]}" if ":" in self.target else ""
        return f"{self.arch}, {self.multiprocessors} SMs, {'tuned' if self.large_smem else 'portable'} path{code}"

    def lacks(self, needs: Needs) -> str | None:
        """Why it cannot run a back end, if so."""
        own = self.architecture
        if missing := [feature for feature in needs.features if feature not in own.features]:
            return f"it needs {', '.join(missing)}, which {self.arch} lacks"
        if needs.shared_bytes > own.shared_bytes:
            return f"it needs {needs.shared_bytes >> 10} KiB of shared memory, more than {self.arch} has"
        if "clusters" in needs.features and not self.clusters_of_8:
            return "it needs clusters of 8 CTAs, and none fits on this part of the GPU"
        return f"{PORTABLE_VARIABLE} is set" if self.portable and needs != ANY_GPU else None

    def uses(self, feature: Feature) -> bool:
        """Whether a kernel that can do without the feature should use it."""
        fits = feature != "clusters" or self.clusters_of_8 > 0
        return feature in self.architecture.verified and not self.portable and fits

    @property
    def large_smem(self) -> bool:
        """Whether such a kernel may plan for 227 KiB of shared memory, and not for 99."""
        return self.uses("WGMMA")

    def ctas_that_fit(self, shared_bytes: int) -> int:
        """On one SM, by their shared memory."""
        return (self.architecture.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)

    @property
    def widest_cluster(self) -> int:
        """Clusters of 16 are for a full chip, where they leave few SMs idle."""
        return 16 if self.multiprocessors >= 128 and self.clusters_of_16 else 8

    def clusters_at_once(self, size: int) -> int:
        """Of 8 or 16 CTAs. Plans leave the SMs of one cluster over, so that most cards of a kind get the same."""
        return min(max(1, self.multiprocessors // size - 1), self.clusters_of_16 if size == 16 else self.clusters_of_8)

    def cluster_for(self, count: int, most: int) -> int:
        """The largest size, of at most `most` and 8 CTAs with an SM each, at which `count` clusters run at once."""
        at_once = zip((*SMALL_CLUSTERS, 8), (*self.small_clusters, self.clusters_of_8), strict=True)
        return max((size for size, fit in at_once if size <= most and count <= fit), default=1)

    def without(self, held: int) -> "Gpu":
        """What is left while another kernel holds that many SMs, wherever they lie.

        Each may break a cluster. But a GPC has room for two of 8, and the other kernel's CTAs go to the GPCs in turn.
        """
        if 2 * held > self.multiprocessors:
            raise UnsupportedValue(
                f"leave_sms_free was given {held}; on a GPU of {self.multiprocessors} SMs it takes at most half of them"
            )
        return self._replace(
            multiprocessors=self.multiprocessors - held,
            clusters_of_8=max(self.clusters_of_8 - held, (self.clusters_of_8 + 1) // 2),
            clusters_of_16=max(self.clusters_of_16 - held, 0),
        )


pretended: dict[int, Gpu] = {}  # by thread: the GPU that calls are planned for, wherever their tensors are


@contextlib.contextmanager
def pretending(gpu: Gpu | None) -> Iterator[None]:
    """Calls inside must not launch."""
    thread = threading.get_ident()
    if gpu is not None:
        pretended[thread] = gpu
    try:
        yield
    finally:
        pretended.pop(thread, None)
