"""Each kind of projector on random weights: against libmtmd's own evaluation, and with the caches and speculation."""

import ctypes
import functools
import threading

import numpy as np
import pytest
from conftest import user
from tiny_heads import write_pair
from tiny_projectors import KINDS, medium_for, picture, saved, sound, write_projector, write_seeing

from edge_smcsd import ContextError, InputError, ModelError
from edge_smcsd.caches.spans import Viewer
from edge_smcsd.llama.gguf.header import read_header
from edge_smcsd.llama.projector import Projector, _mtmd
from edge_smcsd.llama.runtime import api
from edge_smcsd.llama.weights import Placement, Weights
from edge_smcsd.proposers.head import DraftHead

GREEDY = {"temperature": 0, "max_tokens": 12, "logprobs": 5}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda kind="tiles": write_seeing(tmp_path_factory.mktemp("seeing"), kind))


def scores(reply):
    return np.array([[other.logprob for other in one.top] for one in reply.logprobs])


def assert_same(reply, other):
    assert reply.tokens == other.tokens
    assert np.abs(scores(reply) - scores(other)).max() < 0.02


def by_libmtmd(path, media, text, continuation):
    """The best five log probabilities before each token, in a plain context that libmtmd fills by itself."""
    mtmd, weights = _mtmd(), Weights(read_header(path), Placement(window=2048, threads=1, kernels=False))
    params = api.llama_context_default_params()
    params.n_ctx = params.n_ubatch = 2048
    params.n_threads = params.n_threads_batch = 1
    context, own = api.llama_init_from_model(weights.handle, params), mtmd.mtmd_context_params_default()
    own.warmup, own.n_threads = False, 1
    projector = mtmd.mtmd_init_from_file(bytes(path.with_name("mmproj-owl-F32.gguf")), weights.handle, own)
    arrays = [(ctypes.c_uint8 * len(data)).from_buffer_copy(data) for data in media]
    bitmaps = [mtmd.mtmd_helper_bitmap_init_from_buf(projector, array, len(array), False) for array in arrays]
    data, chunks = text.encode().replace(b"#", mtmd.mtmd_default_marker()), mtmd.mtmd_input_chunks_init()
    prompt = mtmd.mtmd_input_text(data, len(data), False, True)
    assert not mtmd.mtmd_tokenize(projector, chunks, prompt, (ctypes.c_void_p * len(media))(*bitmaps), len(media))
    assert not mtmd.mtmd_helper_eval_chunks(projector, context, chunks, 0, 0, 2048, True, ctypes.c_int32())
    found = []
    for token in continuation:
        logits = np.array(api.llama_get_logits_ith(context, -1)[: weights.vocabulary.size])
        found.append(np.sort(logits - np.logaddexp.reduce(logits))[::-1][:5])
        assert not api.llama_decode(context, api.llama_batch_get_one((ctypes.c_int32 * 1)(token), 1))
    mtmd.mtmd_free(projector), api.llama_free(context), weights.close()
    return np.array(found)


@pytest.mark.parametrize("kind", ["m-rope", "hybrid", "non-causal", "audio"])
def test_logits_match_libmtmds_own(seeing, load, kind):
    media = [medium_for(kind, seed) for seed in (0, 1)]
    parts = [{"type": "text", "text": "Is"}, {"type": "image", "image": media[0]}, {"type": "text", "text": "like"}]
    messages = user([*parts, {"type": "image", "image": media[1]}, {"type": "text", "text": "?"}])
    reply = load(seeing(kind)).chat(messages, **GREEDY | {"temperature": 1, "seed": 0})
    text = "<|im_start|>user\nIs#like#?<|im_end|>\n<|im_start|>assistant\n"
    assert np.abs(scores(reply) - by_libmtmd(seeing(kind), media, text, reply.tokens)).max() < 0.02
    assert np.abs(scores(reply) - by_libmtmd(seeing(kind), media[::-1], text, reply.tokens)).max() > 0.1


@pytest.mark.parametrize("kind", KINDS)
def test_a_medium_is_encoded_once_and_shares_nothing_with_another(seeing, load, root, kind):
    def ask(llm, seed, question="What?", **settings):
        messages = [{"role": "system", "content": "Look. " * 90}, *user(question)]
        reply = llm.chat(messages, images=medium_for(kind, seed), **GREEDY, **settings)
        assert reply.stats.media_tokens
        return reply

    llm = load(seeing(kind), kernels="off")
    fresh = [ask(llm, seed, question, cache=False) for seed, question in ((0, "What?"), (1, "What?"), (0, "Why?"))]
    assert not list(root.rglob("prompts/*"))
    assert np.abs(scores(fresh[0])[0] - scores(fresh[1])[0]).max() > 0.02
    replies = [ask(llm, 0), ask(llm, 1), ask(llm, 0, "Why?"), ask(llm, 0, "Why?")]
    llm.close()
    replies.append(ask(load(seeing(kind), kernels="off"), 0, "Why?"))
    for reply, expected in zip(replies, [*fresh, fresh[2], fresh[2]]):
        assert_same(reply, expected)
    rows = fresh[0].stats.media_tokens
    assert [reply.stats.encoded_tokens for reply in replies] == [rows, rows, 0, 0, 0]
    assert replies[3].stats.cached_tokens > 540 + rows
    assert replies[4].stats.cached_tokens > 540 + rows * (kind != "hybrid")  # its checkpoints on the disk lie far apart


def test_a_short_prompts_picture_is_known_after_a_restart_and_in_another_file(seeing, load, root):
    first = load(seeing(), kernels="off").chat("What?", images=picture(), **GREEDY)
    assert first.stats.encoded_tokens == 16
    again = load(seeing(), kernels="off").chat("What?", images=saved(picture(), "WEBP", lossless=True), **GREEDY)
    assert (again.stats.encoded_tokens, again.stats.cached_tokens) == (0, 0)
    assert_same(first, again)


@pytest.mark.parametrize("kind", KINDS)
def test_every_mode_speculates_with_a_blind_draft_and_runs_exact(seeing, load, kind):
    llm = load(seeing(kind), seeing(kind), parallel=4)
    ask = functools.partial(llm.chat, "What?", images=medium_for(kind), **GREEDY)
    plain = ask(mode="plain")
    for mode in ("exact", "smc", "paper"):
        reply = ask(mode=mode, draft_tokens=3)
        assert_same(reply, plain)
        assert reply.stats.mode == "exact" and reply.stats.draft_steps
    sampled = {"temperature": 1, "particles": 3, "repeat_penalty": 1.2, "repeat_last_n": -1, "max_tokens": 6, "seed": 0}
    assert len(ask(**sampled, vote="text", draft_tokens=2).candidates) > 1
    assert ask(**sampled, power=2, draft_tokens=2).stats.draft_steps == 0
    assert llm.chat("Words alone", mode="smc", max_tokens=1).stats.mode == "smc"


@pytest.mark.parametrize("head", ["mtp", "eagle3", "dflash", "gemma4-assistant"])
def test_a_head_drafts_on_after_a_picture(tmp_path, load, monkeypatch, head):
    target, draft = write_pair(tmp_path, head)
    projector = write_projector(tmp_path / "p.gguf", "qwen3vl_merger" if head == "mtp" else "idefics3")
    guesses, propose = [], DraftHead.propose
    monkeypatch.setattr(DraftHead, "propose", lambda own, node: guesses.append(1) or propose(own, node))
    llm = load(target, draft, mmproj=projector, chat_template="{{ messages[-1].content }}")
    for _ in range(2):
        guesses.clear()
        reply = llm.chat("ABCDEF", images=picture(size=(120, 120)), max_tokens=24, draft_tokens=3, seed=0)
        assert reply.text == "GHIJKLMNOPQRSTUVWXYZabcd" and guesses and reply.stats.rounds <= 9
        assert reply.stats.media_tokens > 128


@pytest.mark.parametrize("kind", ["m-rope", "hybrid"])
def test_replies_that_crowd_each_other_out_keep_their_pictures(seeing, load, kind):
    llm = load(seeing(kind), ctx=320, parallel=4)
    ask = functools.partial(llm.chat, "What?", **GREEDY | {"max_tokens": 200, "logit_bias": {0: -100, 2: -100}})
    pictures = [picture(seed, (32, 24 + 8 * seed)) for seed in range(4)]
    alone = [scores(ask(images=one, cache=False))[0] for one in pictures]
    together = [ask(images=one) for one in pictures]
    for reply, first in zip(together, alone):
        assert np.abs(scores(reply)[0] - first).max() < 0.02
        assert llm.pair._read(reply._channel.prompt_tokens, reply.tokens, reply._channel.settings,
                              lambda logits, _, token: logits.max() - logits[token] < 0.05, media=reply._channel.media) == [True] * 200  # fmt: skip


def test_encoding_shows_progress_lets_others_go_on_and_stops_when_cancelled(seeing, load, monkeypatch):
    llm, encode, seen, started = load(seeing()), Projector.encode, [], threading.Event()

    def watched(projector, chunk, watcher):
        def watch(share):
            started.wait()
            if len(seen) == 6:
                looking.cancel()
            goes_on = watcher(share)
            seen.append((looking.progress[0], len(talking._channel.tokens)))
            return goes_on

        return encode(projector, chunk, watch)

    ask = functools.partial(llm.chat, "What?", images=picture(5, (96, 64)), **GREEDY)
    llm.prompt_length("What?", images=picture())  # it loads the projector
    with monkeypatch.context() as patch:
        patch.setattr(Projector, "encode", watched)
        # Only letters, since a token that begins a longer character is held back.
        talking = llm.complete("Go on", mode="plain", max_tokens=1500, logit_bias={"a": 100})
        looking = ask()
        started.set()
        assert looking.finish_reason == "cancelled"
    talking.cancel()
    progress, others_tokens = zip(*seen)
    assert len(seen) == 7 and list(progress) == sorted(set(progress))  # three tiles of two layers, and one layer
    assert len(set(others_tokens)) == 4
    again = ask()
    assert (again.stats.media_tokens, again.stats.encoded_tokens) == (7 * 16, 4 * 16)
    assert_same(again, ask(cache=False))


@pytest.mark.parametrize("kind", ["tiles", "m-rope", "non-causal"])
def test_no_size_of_picture_brings_llama_cpp_down(seeing, load, kind):
    for tokens in (16, 1500) if kind != "non-causal" else (16,):
        llm = load(seeing(kind), image_tokens=tokens)
        counts = [
            llm.chat("?", images=picture(size=size), max_tokens=1).stats.media_tokens
            for size in ((1, 1), (9000, 1), (2, 3000), (700, 700))
        ]
        assert max(counts) == 256 if kind == "non-causal" else min(tokens, 250) * 0.9 < max(counts) <= tokens


def test_a_piece_that_fits_no_pass_is_refused(seeing, load, monkeypatch):
    monkeypatch.setattr("edge_smcsd.llama.gguf.projector._NOT_CAUSAL", ())  # as for a family that we have not met
    with pytest.raises(InputError, match="256 tokens at once, and the model was loaded for 128"):
        load(seeing("non-causal")).chat("?", images=picture())


def test_what_a_model_cannot_take_is_refused_by_name(seeing, gguf, load):
    llm = load(seeing(), ctx=256)
    with pytest.raises(InputError, match="cannot see pictures; give its projector with --mmproj"):
        load(gguf()).chat("?", images=picture())
    with pytest.raises(InputError, match="cannot see"):
        load(seeing(), mmproj="none").chat("?", images=picture())
    with pytest.raises(InputError, match="cannot hear"):
        llm.chat("?", audio=sound())
    with pytest.raises(InputError, match="65 pictures and sounds, and the limit is 64"):
        llm.chat("?", images=[saved(picture())] * 65)
    with pytest.raises(ContextError, match="at least"):
        llm.chat("?", images=[saved(picture())] * 64)
    with pytest.raises(InputError, match="cannot read absent"):
        llm.chat("?", images="absent.png")
    with pytest.raises(InputError, match="leaves out the message"):
        load(seeing(), chat_template="{{ 'Hi' }}").chat("?", images=picture())
    hearing = load(seeing("audio"))
    for data, cause in ((sound(seconds=0), "must last"), (sound(seconds=601, rate=50), "must last"), (sound()[:20], "damaged")):  # fmt: skip
        with pytest.raises(InputError, match=cause):
            hearing.chat("?", audio=data)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"out": 32}, "cannot load"), ({"edit": lambda shapes: shapes | {"v.blk.1.attn_q.weight": (64, 32)}}, "crashes")],
)
def test_a_projector_that_does_not_fit_costs_one_line_and_leaves_text_working(gguf, load, tmp_path, options, cause):
    llm = load(gguf(), mmproj=write_projector(tmp_path / "p.gguf", **options), kernels="off")
    with pytest.raises(ModelError, match=f"{cause}.* p.gguf as a projector of"):
        llm.chat("?", images=picture())
    assert llm.chat("?", max_tokens=2).tokens


def test_a_conversation_keeps_its_pictures_and_a_context_leaves_them_out(seeing, load):
    llm = load(seeing())
    talk = llm.conversation(max_tokens=3)
    first = talk.chat("What?", images=[picture(7)])
    second = talk.chat("Why?")
    assert (second.stats.media_tokens, second.stats.encoded_tokens) == (16, 0)
    assert first.context == llm.chat("What?", max_tokens=1).context[:-1] + first.tokens
    assert llm.surprise(second).tokens >= len(second.tokens)


def test_a_template_that_wants_parts_gets_them(seeing, load):
    by_parts = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}:"
    by_text = "{% for m in messages %}{{ m.content }}{% endfor %}:"
    replies = [
        load(seeing(), chat_template=one).chat("What?", images=picture(), **GREEDY) for one in (by_parts, by_text)
    ]
    assert_same(*replies)


def test_an_encoder_runs_on_our_kernels(gguf, load, tmp_path):
    projector = write_projector(tmp_path / "p.gguf", matrices="Q8_0")
    ours, theirs = (load(gguf(), mmproj=projector, kernels=kernels) for kernels in ("auto", "off"))
    if not (plugin := ours.pair.models[0].kernels.plugin):
        pytest.skip("our kernels do not run here")
    first = ours.chat("?", images=picture(), **GREEDY, cache=False)
    assert np.abs(scores(first)[0] - scores(theirs.chat("?", images=picture(), **GREEDY, cache=False))[0]).max() < 0.05
    (piece,), before = first._channel.media.pieces.values(), plugin.counts()
    piece.embedded(Viewer(cache=False), 0)
    assert np.subtract(plugin.counts(), before).tolist() == [12, 0, 2, 0]
