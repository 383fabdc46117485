"""A picture of which keys each query chose."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

_MAX_CELLS = 1024


def plot_selection(positions: Tensor, title: str, path: Path) -> None:
    """A cell covers a run of queries and a run of keys, and shows the share of those pairs that was selected."""
    positions = positions.cpu().long()
    rows, keys = len(positions), max(int(positions.max()) + 1, 1)
    row_cell = torch.arange(rows) * min(rows, _MAX_CELLS) // rows
    key_cell = torch.arange(keys) * min(keys, _MAX_CELLS) // keys
    area = row_cell.bincount()[:, None] * key_cell.bincount()
    cells = (row_cell[:, None] * area.shape[1] + key_cell[positions])[positions >= 0]
    share = cells.bincount(minlength=area.numel()).view(area.shape) / area

    figure = Figure(figsize=(11, 4), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(share.numpy(), aspect="auto", cmap="Blues", vmin=0, extent=(0, keys, rows, 0))
    axes.set(xlabel="key position", ylabel="query")
    axes.set_title(title, fontsize=10, parse_math=False)
    figure.colorbar(image, label="share selected")
    figure.savefig(path, dpi=130)
