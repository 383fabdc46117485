"""A serving loop around one sparse layer: chunked prefill, a shared prefix, drafts with rollback, and a CUDA graph.

python examples/serving_loop.py

The "model" is a table of random vectors for each token, so that the loop can check itself: however a token's keys got
into the cache, its output must equal that of one plain prefill. Without a GPU it runs the same steps eagerly.
"""

import torch

import keysieve as ks

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
PAGE, PAGES_EACH, K, CHUNK, DRAFT, VOCABULARY = 64, 4, 32, 48, 3, 500
SHAPES = {"index_q": (32, 128), "weights": (32,), "index_key": (128,), "q": (8, 512), "q_rope": (8, 64)}
SHAPES |= {"latent": (512,), "rope": (64,)}
MODEL = {name: torch.randn(VOCABULARY, *shape).bfloat16() for name, shape in SHAPES.items()}

index, latents = ks.IndexCache.empty(16, PAGE), ks.LatentCache.empty(16, PAGE)
free_pages = list(range(16))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def new_pages(count):
    return [free_pages.pop() for _ in range(count)]


def layer(tokens, batch):
    """Caches the step's tokens, and attends each to the keys that it selects. Nothing here waits for the GPU."""
    x = {name: table[tokens] for name, table in MODEL.items()}
    slots = batch.new_slots(len(tokens), PAGE)
    index.write(slots, x["index_key"])
    latents.write(slots, x["latent"], rope=x["rope"])
    chosen = ks.select_tokens(x["index_q"], x["weights"], index, batch, K)
    return ks.sparse_attention(x["q"], latents, chosen.slots, q_rope=x["q_rope"], scale=0.07, batch_invariant=True).out


def prefill(pages, tokens, cached=0, chunk=CHUNK):
    """The outputs of the tokens from `cached` on, a chunk at a time."""
    outs = []
    for start in range(cached, len(tokens), chunk):
        part = tokens[start : start + chunk]
        outs.append(layer(ints(part), ks.Batch(ints([pages]), ints([start + len(part)]))))
    return torch.cat(outs)


def fork(pages, shared):
    """Pages for a request that starts with `shared` tokens of another. It shares full pages, and copies the rest."""
    full, rest = divmod(shared, PAGE)
    own, places = pages[:full] + new_pages(PAGES_EACH - full), torch.arange(rest)
    for cache in (index, latents):
        cache.copy(pages[full] * PAGE + places, own[full] * PAGE + places)
    return own


def replayable(step):
    """`step` as a function that replays it from a CUDA graph."""
    if not torch.cuda.is_available():
        return step
    step()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    return lambda: (graph.replay(), out)[1]


def random_tokens(count):
    return torch.randint(VOCABULARY, (count,)).tolist()


# Two requests, of which the second shares the first one's opening 100 tokens.
texts = [random_tokens(130)]
tables = [new_pages(PAGES_EACH)]
outs = [prefill(tables[0], texts[0])]
texts.append(texts[0][:100] + random_tokens(20))
tables.append(fork(tables[0], 100))
outs.append(torch.cat([outs[0][:100], prefill(tables[1], texts[1], cached=100)]))

# Decode, with DRAFT rows for each request. The graph reads these tensors. At lengths of 0 it writes no key.
drafts, batch = torch.zeros(2, DRAFT, dtype=torch.int32), ks.Batch(ints(tables), ints([0, 0]))
decode = replayable(lambda: layer(drafts.view(-1), batch))
for _ in range(6):
    drafts.random_(VOCABULARY)
    batch.lengths.copy_(ints([len(text) + DRAFT for text in texts]))
    verified = decode().unflatten(0, drafts.shape)
    for request, accepted in enumerate(torch.randint(1, DRAFT + 1, (2,)).tolist()):
        # Rolling back is only a shorter length: no row sees the rejected keys, and the next step overwrites them.
        texts[request] += drafts[request, :accepted].tolist()
        outs[request] = torch.cat([outs[request], verified[request, :accepted]])

for text, out in zip(texts, outs, strict=True):
    assert torch.equal(out, prefill(new_pages(PAGES_EACH), text, chunk=len(text)))
    print(f"{len(text)} tokens: the same bits as one plain prefill")
