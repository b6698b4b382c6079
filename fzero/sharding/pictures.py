"""Which rank holds which part of a leaf, as a small SVG."""

from fzero.runtime.grid import name_ranks
from fzero.sharding.layout import Layout
from fzero.sharding.specs import axes_by_dim
from fzero.tables import colour_of

_MOST_SHARDS = 64
_LONG_SIDE, _ROW, _COLUMN = 150, 15, 24  # pixels


def picture_of(layout: Layout) -> str:
    """An SVG of a leaf's shards. It draws two dimensions: those that are split, or else the first two."""
    grid, shape = layout.grid, layout.shape
    parts = [grid.size(axes) for axes in axes_by_dim(layout.spec, len(shape))]
    drawn = sorted(sorted(range(len(shape)), key=lambda dim: parts[dim] == 1)[:2])
    if layout.ranks > _MOST_SHARDS or 0 in shape:
        return f"{layout.ranks} shards" if 0 not in shape else "empty"
    down, across = ([None, None, *drawn])[-2:]
    height = _ROW * min(parts[down], 8) if down is not None else _ROW
    width = max(_LONG_SIDE, _COLUMN * min(parts[across], 16) if across is not None else 0)
    holders: dict[tuple[float, ...], list[int]] = {}
    for rank in range(grid.size()):
        if 0 not in layout.shard_shape(rank):
            cuts = layout.slices(rank)
            x, y = (
                (0.0, 1.0) if d is None else (cuts[d].start / shape[d], cuts[d].stop / shape[d]) for d in (across, down)
            )
            box = x[0] * width, y[0] * height, (x[1] - x[0]) * width, (y[1] - y[0]) * height
            holders.setdefault(box, []).append(rank)
    shards = []
    for (left, top, wide, high), ranks in holders.items():
        everyone = len(ranks) == grid.size() > 1
        label, colour = ("all", "#777777") if everyone else (name_ranks(ranks).split(" ", 1)[1], colour_of(ranks[0]))
        label_fits = high >= 8 and wide >= 6 * len(label)
        text = f'<text x="{left + wide / 2:.4g}" y="{top + high / 2 + 3.5:.4g}">{label}</text>' if label_fits else ""
        shards.append(
            f'<g><title>{name_ranks(ranks)}</title><rect x="{left:.4g}" y="{top:.4g}" width="{wide:.4g}" '
            f'height="{high:.4g}" fill="{colour}" stroke="white"/>{text}</g>'
        )
    style = 'font-size="10" font-family="sans-serif" text-anchor="middle" fill="white" style="display:block"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>{"".join(shards)}</svg>'
