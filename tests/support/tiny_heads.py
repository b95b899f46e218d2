"""Tiny targets that count through an alphabet, each with a draft head of one kind that is built to predict it.

A head's guess rests on the hidden state from just the right position, so a wrongly wired one is refused. With `noise`
every other weight is random too, and every cell and position then shows in the head's logits.
"""

import numpy as np
import tiny

ALPHABET = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcde"
TOKENS = [tiny.token_of(letter) for letter in ALPHABET]
COUNT, WIDTH, HEAD = len(ALPHABET), tiny.WIDTH, tiny.WIDTH // tiny.HEADS
KINDS = ("mtp", "mtp-sidecar", "gemma4-assistant", "eagle3", "dflash")
BLOCK, CONSTANT = 4, WIDTH - 1  # the dimension that is 1 for every token
SAME = np.eye(WIDTH)


def ahead(steps):
    """From a letter's embedding to that of a later one."""
    matrix = SAME.copy()
    matrix[:COUNT, :COUNT] = np.roll(np.eye(COUNT), steps, axis=0)
    return matrix


def _quiet(tensors, noise):
    """Gemma normalises each layer's output, so there it is the norm that sets its size."""
    damped = [name for name, values in tensors.items() if values.ndim > 1 or "post_" in name]
    return tensors | {name: tensors[name] * noise for name in damped}


def _counting(tensors, noise, sharpness=4.0):
    tensors = _quiet(tensors, noise)
    tensors["token_embd"][TOKENS] += SAME[:COUNT]
    tensors["token_embd"][:, CONSTANT] = 1
    tensors["output"][TOKENS] += sharpness * ahead(1)[:COUNT]
    return tensors


def _random(shapes, noise, seed=5):
    return _quiet(tiny.filled(shapes, np.random.default_rng(seed), 0.2), noise)


def _mtp_layer(noise):
    shapes = tiny.layer_shapes("qwen35", 2, WIDTH, attends=True)
    tensors = _random(
        shapes | {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}, noise
    )
    tensors["nextn.eh_proj"] += np.hstack([SAME, ahead(1)]) / 8
    return {f"blk.2.{name}": values for name, values in tensors.items()}


def _assistant(tensors, noise):
    """It is half as wide as its target, and so just holds the letters."""
    narrow, size = WIDTH // 2, len(tensors["token_embd"])
    shapes = {"token_embd": (size, narrow), "output_norm": (narrow,), "rope_freqs": (HEAD // 2,)}
    shapes |= {"nextn.pre_projection": (narrow, 2 * WIDTH), "nextn.post_projection": (WIDTH, narrow)}
    layer = {
        name: shape
        for name, shape in tiny.layer_shapes("gemma4", 0, narrow).items()
        if name[:6] not in ("attn_k", "attn_v")
    }
    layer |= {
        "attn_q": (WIDTH, narrow),
        "attn_output": (narrow, WIDTH),
        "attn_q_norm": (HEAD,),
        "layer_output_scale": (1,),
    }
    tensors = _random(shapes | {f"blk.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}, noise)
    tensors["nextn.pre_projection"][:COUNT] += np.hstack([SAME / WIDTH**0.5, ahead(1) / COUNT**0.5])[:COUNT]
    tensors["nextn.post_projection"][:COUNT] += SAME[:COUNT, :narrow]
    tensors["token_embd"][TOKENS] += 4 * ahead(1)[:COUNT, :narrow]
    return tensors


def _eagle(tensors, noise):
    """Its feed-forward network passes the state on one letter: silu(gate) is a constant, from the constant dimension.

    It scores only the letters, and takes the target's embeddings.
    """
    shapes = tiny.layer_shapes("eagle3", 0, WIDTH) | {"attn_norm_2": (WIDTH,)}
    shapes |= {f"attn_{part}": (WIDTH, 2 * WIDTH) for part in "qkv"}
    shapes = {f"blk.0.{name}": shape for name, shape in shapes.items()}
    tensors = _random(shapes | {"fc": (WIDTH, 3 * WIDTH), "output_norm": (WIDTH,), "output": (COUNT, WIDTH)}, noise)
    normed = (WIDTH / 2) ** 0.5
    tensors["fc"] += np.hstack([SAME, SAME, 0 * SAME]) / 2
    tensors["blk.0.ffn_gate"][:, CONSTANT] += 20 / normed
    tensors["blk.0.ffn_up"] += SAME / normed / 20
    tensors["blk.0.ffn_down"] += ahead(1) - SAME
    tensors["output"] += 4 * ahead(1)[:COUNT]
    return tensors | {"d2t": np.array(TOKENS, np.int64)}


def _dflash(tensors, noise):
    """Each mask attends to the cell one block before it, by queries that are the keys turned through that distance."""
    shapes = {f"blk.0.{name}": shape for name, shape in tiny.layer_shapes("dflash", 0, WIDTH).items()}
    tensors = _random(shapes | {"fc": (WIDTH, 2 * WIDTH), "enc.output_norm": (WIDTH,), "output_norm": (WIDTH,)}, noise)
    angles, fast = -BLOCK * 1e4 ** -(np.arange(8) / (HEAD // 2)), np.arange(8)
    tensors["fc"] += np.hstack([SAME, SAME])
    tensors["blk.0.attn_k"][fast, CONSTANT] += 1
    tensors["blk.0.attn_q"][[*fast, *(fast + HEAD // 2)], CONSTANT] += [*np.cos(angles), *np.sin(angles)]
    tensors["blk.0.attn_q_norm"] *= 20
    tensors["blk.0.attn_v"][:COUNT] += ahead(BLOCK - 1)[:COUNT]
    tensors["blk.0.attn_output"] += SAME
    return tensors


def mtp_inside(noise=0.0, sharpness=4.0):
    """The arguments of `tiny.write`."""
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    return {
        "architecture": "qwen35",
        "keys": keys,
        "edit": lambda t: _counting(t, noise, sharpness) | _mtp_layer(noise),
    }


def write_pair(folder, kind, noise=0.0, sharpness=4.0, **changes):
    """The target and its head, which is the same file for "mtp". `changes` are to the head's keys."""
    target, head = folder / "owl-F32.gguf", folder / f"{'mtp' if 'mtp' in kind or 'gemma' in kind else kind}-owl.gguf"

    def counting(tensors):
        return _counting(tensors, noise, sharpness)

    def layer_alone(tensors):
        return {name: values for name, values in whole["edit"](tensors).items() if name[:5] not in ("blk.0", "blk.1")}

    whole = mtp_inside(noise, sharpness)
    if kind == "mtp":
        return (tiny.write(target, **whole),) * 2
    architecture, layers, keys, edit = {
        "mtp-sidecar": ("qwen35", 2, whole["keys"], layer_alone),
        "gemma4-assistant": (kind, 2, {"embedding_length": 32, "feed_forward_length": 32, "embedding_length_out": WIDTH}, lambda t: _assistant(t, noise)),
        "eagle3": (kind, 1, {"target_layers": [0, 1, 2], "target_hidden_size": WIDTH}, lambda t: _eagle(t, noise)),
        "dflash": (kind, 1, {"target_layers": [0, 1], "block_size": BLOCK}, lambda t: _dflash(t, noise)),
    }[kind]  # fmt: skip
    family = {"mtp-sidecar": "qwen35", "gemma4-assistant": "gemma4", "eagle3": "qwen3", "dflash": "lfm2"}[kind]
    tiny.write(target, architecture=family, edit=counting)
    return target, tiny.write(head, architecture=architecture, layers=layers, keys=keys | changes, edit=edit)
