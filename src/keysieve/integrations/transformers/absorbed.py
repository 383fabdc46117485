"""The matrix and bias of `kv_b_proj`, which absorbed attention applies to the queries and outputs instead of the keys.

A quantised, adapted, hooked or offloaded projection shows them by what it does to probes. Those are as large as real
latents, since a static quantiser saturates above what it was calibrated on.

The matrix is its answer to the identity, whose lines each have one latent dim. So a LoRA's dropout keeps or drops a dim
for all of a call's tokens at once. A mask for each token would leave nothing to absorb.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from keysieve.errors import UnsupportedValue
from keysieve.integrations.transformers import probes
from keysieve.integrations.transformers.step import in_graph
from keysieve.runtime.sizes import ceil_div

_OVER_BIAS = 64.0  # how much larger probes are beside a bias, so that subtracting that loses few of the matrix's bits
_TF32_EPSILON = 2.0**-10
_SWEEP = 32  # sizes within an octave, over which the rounding of quantised inputs averages out
_MOST_ROUNDING, _LEAST_GAIN = 0.08, 0.005  # e4m3 is off by up to 1/16; a smaller gain is the output's own noise


def _described(value: object) -> object:
    """What changes when the value does, as far as the host can tell."""
    if isinstance(value, Tensor):
        address = value.data_ptr() if type(value) in (Tensor, nn.Parameter) else None
        return id(value), address, None if value.is_inference() else value._version
    if isinstance(value, dict):
        return [(name, _described(one)) for name, one in value.items()]
    if isinstance(value, list | tuple):
        return [_described(one) for one in value]
    return value if isinstance(value, bool | int | float | str) else id(value)


def _dropouts(linear: nn.Module) -> dict[str, nn.Module]:
    return {name: one for name, one in linear.named_modules() if isinstance(one, nn.Dropout) and one.training and one.p}


@contextlib.contextmanager
def _without_dropout(linear: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for one in _dropouts(linear).values():
            stack.callback(one.eval().train)
        yield


class Probed(NamedTuple):
    """The projection, its layer's name for it and the norm before it, and the form of their input."""

    name: str
    linear: nn.Module
    norm: nn.Module
    rank: int
    sequences: int
    dtype: torch.dtype
    device: torch.device

    def __call__(self, lines: Tensor) -> Tensor:
        with probes.probing(self.device), _without_dropout(self.linear):
            out: Tensor = self.linear(lines.to(self.dtype).repeat(self.sequences, 1, 1))
        return out

    def state(self) -> object:
        kind = self.device.type
        modes = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), torch.is_inference_mode_enabled()
        hooks = [*modules._global_forward_hooks, *modules._global_forward_pre_hooks]
        return self, modes, hooks, [(type(part), _described(vars(part))) for part in self.linear.modules()]

    def digest(self, size: float) -> Tensor:
        """For changes that leave no trace on the host: through `.data`, by a fused optimiser, or within a hook."""
        tensors = [one.detach() for one in (*self.linear.parameters(), *self.linear.buffers()) if one.numel()]
        readable = tensors and all(type(one) is Tensor and not one.is_meta for one in tensors)
        if not readable or any(map(probes.is_hooked, self.linear.modules())):
            return self(size * probes.signs(1, self.rank, self.device))
        matrices = [one.reshape(len(one) if one.dim() else 1, -1).contiguous().view(torch.uint8) for one in tensors]
        return torch.cat([one.sum(axis, dtype=torch.int32).to(self.device) for one in matrices for axis in (0, 1)])

    def response(self, size: float) -> tuple[float, bool] | None:
        """None unless it is affine at this size. Else what undoes the rounding of such inputs, and if it has a bias."""
        signs = probes.signs(1, self.rank, self.device)[0]
        even, steps = (
            signs * (torch.arange(self.rank, device=self.device) % 2),
            torch.arange(_SWEEP, device=self.device),
        )
        steps = (1 - steps / (2 * _SWEEP))[:, None]
        out = self(size * torch.cat([torch.stack([signs, 0 * signs, even, signs - even, -signs]), steps * signs]))
        epsilon = max(torch.finfo(out.dtype).eps, _TF32_EPSILON if out.is_cuda else 1e-5)
        out = out.to(self.device, torch.float32)
        whole, zero, one_half, other_half, negated, again = out[:, :6].unbind(1)
        rounding, line, sweep = epsilon * whole.norm(dim=1).amax(), whole[0] - zero[0], out[0, 5:] - zero[0]
        gain = ((sweep.sum(0) * line).sum() / (line.square().sum() * steps.sum())).nan_to_num(1.0)

        def differ(got: Tensor, wanted: Tensor, roundings: float) -> bool:
            return not (got - wanted).norm(dim=1).amax() <= roundings * rounding

        if (
            differ(whole, again, 0.5)
            or differ(whole + zero, one_half + other_half, 2)
            or differ(whole + negated, 2 * zero, 2)
            or not (sweep / steps - gain * line).norm(dim=1).amax() <= _MOST_ROUNDING * line.norm() + 4 * rounding
        ):
            return None
        if differ(whole, whole[:1], 0.5) or differ(zero, zero[:1], 0.5):
            got = f"{self.name} differs between sequences, as with mixed adapter_names"
            raise UnsupportedValue(f"{got}; keysieve takes one map")
        return float(gain) if abs(gain - 1) > _LEAST_GAIN else 1.0, bool(zero.any())

    def size_and_gain(self) -> tuple[float, float]:
        """It must be one affine map of all tokens, at some size from the latents' largest down to their usual."""
        if any("lora_dropout" not in name.split(".") for name in _dropouts(self.linear)):
            raise UnsupportedValue(f"{self.name} has dropout; keysieve absorbs it, so it takes none but lora_dropout")
        with probes.probing(self.device):
            latents = self.norm(probes.tokens(self.sequences, self.rank, self.dtype, self.device)).float()
        size, usual = map(probes.power_of_two_below, (latents.abs().amax(), latents.square().mean().sqrt()))
        while (found := self.response(size)) is None:
            if (size := size / 2) < usual:
                raise UnsupportedValue(
                    f"{self.name} is not one affine map of each token; keysieve absorbs it, so it takes one"
                )
        gain, has_bias = found
        larger = self.response(_OVER_BIAS * size) if has_bias else None
        return (size, gain) if larger is None else (_OVER_BIAS * size, larger[0])


class Absorbed:
    """What is known of one layer's projection, until that changes."""

    def __init__(self) -> None:
        self._state: object = None
        self._size = self._gain = 1.0
        self._digest: Tensor | None = None
        self._kept: tuple[Tensor, Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Absorbed, ()

    def check(self, probed: Probed, thorough: bool) -> None:
        """Probes it again if it has changed. Unless `thorough`, only the host is asked whether it has."""
        if probes.is_plain(probed.linear):
            self._state = self._digest = self._kept = None
            return
        device = next((one.device for one in probed.linear.parameters() if not one.is_meta), probed.device)
        probed = probed._replace(device=device)
        if self._state == probed.state() and self._digest is not None:
            if not thorough:
                return
            if torch.equal(self._digest, probed.digest(self._size)):
                self._state = probed.state()
                return
        self._state = self._kept = None
        self._size, self._gain = probed.size_and_gain()
        self._digest = probed.digest(self._size)
        if not torch.is_grad_enabled() and not any(one.is_meta for one in probed.linear.parameters()):
            with probes.probing(device), _without_dropout(probed.linear):
                self._kept = self._measured(probed.linear, probed.rank, probed.sequences, probed.dtype, device)
        self._state = probed.state()

    def matrix_and_bias(self, linear: nn.Module, rank: int, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        """[out, in] and [out], after `check`. A graph cannot notice a change, so it measures them on every replay."""
        if probes.is_plain(linear):
            return linear.weight, linear.bias  # type: ignore[return-value]
        if torch.is_grad_enabled() or in_graph(hidden) or self._kept is None or _dropouts(linear):
            return self._measured(linear, rank, len(hidden), hidden.dtype, hidden.device)
        return self._kept

    def _measured(
        self, linear: nn.Module, rank: int, sequences: int, dtype: torch.dtype, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        bias = linear(torch.zeros(sequences, 1, rank, dtype=dtype, device=device))[0, 0]
        identity = self._size * torch.eye(sequences * ceil_div(rank, sequences), rank, dtype=dtype, device=device)
        columns = linear(identity.view(sequences, -1, rank)).flatten(0, 1)[:rank]
        return ((columns - bias) * (self._gain / self._size)).T, bias
