"""Draw models' attention maps side by side, such as a ReLU model's beside a softmax model's.

python examples/attention_maps.py runs/relu runs/softmax --text "To be, or not to be"
"""

import argparse

from matplotlib.figure import Figure

from llmcupy.api import load

parser = argparse.ArgumentParser(description="One row of maps for each model, one column a head.")
parser.add_argument("models", nargs="+", help="anything that -e takes")
parser.add_argument("--text", default="To be, or not to be, that is the question")
parser.add_argument("--layer", type=int, default=-1, help="from 0; by default the last")
parser.add_argument("--output", default="attention.png")
args = parser.parse_args()

models = [load(name) for name in args.models]
most_heads = max(model.config.heads for model in models)
figure = Figure(figsize=(3 * most_heads + 1, 3.5 * len(models)), layout="constrained")
rows = figure.subfigures(len(models), squeeze=False)[:, 0]

for row, name, model in zip(rows, args.models, models, strict=True):
    ids = model.encode(args.text)
    maps = model.attention(ids)[args.layer]  # (heads, queries, keys)

    # A query sees the keys on or below the diagonal. ReLU gives some of them no weight at all.
    seen = len(maps) * len(ids) * (len(ids) + 1) // 2
    zeros = 1 - (maps != 0).sum() / seen
    title = f"{name}: {model.config.formula}, {zeros:.0%} of the weights are 0"
    print(title)
    row.suptitle(title, parse_math=False)

    words = [repr(model.decode([token]))[1:-1] for token in ids]
    plots = row.subplots(1, len(maps), squeeze=False, sharey=True)[0]
    for head, plot in enumerate(plots):
        image = plot.imshow(maps[head], cmap="Blues", vmin=maps.min(), vmax=maps.max())
        plot.set_title(f"head {head}")
        plot.set_xticks(range(len(ids)), words, rotation=90, fontsize=7, parse_math=False)
        plot.set_yticks(range(len(ids)), words, fontsize=7, parse_math=False)
    row.colorbar(image, ax=plots)

figure.savefig(args.output)
print(f"wrote {args.output}")
