"""The sampling kernels and their NumPy reference against the definitions, in float64."""

import numpy as np
import pytest

from nybble.gpu.device import upload
from nybble.gpu.sampling import (
    MAX_BIASES,
    NO_BIAS,
    NO_TOKEN,
    NOT_FINITE,
    SAMPLE,
    Bias,
    Masks,
    Sampling,
    mask_words,
)
from nybble.gpu.selfcheck.step import upload_requests
from nybble.gpu.spans import Span
from nybble.gpu.tables import is_plain
from support.devices import EMULATED, SPARE, open_device, padded_batch

every_sampler = pytest.mark.parametrize("kind", ["cpu", *EMULATED[:2]])
VOCAB = 9001  # three slices, the last one short and odd


def sample(
    kind,
    logits,
    samplings,
    *,
    history=(0, 0),
    prompt_len=1,
    known=None,
    position=None,
    biases=(),
    allowed=None,
):
    """A sample for each sampling, after `history`. Returns the samples and the slots' tokens.

    `allowed` gives the ids that some of the samples may choose from.
    """
    count, vocab = len(samplings), logits.shape[-1]
    device = open_device(kind, vocab_size=vocab, samples=count + SPARE, slots=count)
    position = len(history) - 1 if position is None else position
    rows = np.full((count + SPARE, vocab + vocab % 2), np.nan, np.float32)
    rows[:count, :vocab] = logits
    tokens, biases = np.tile([*history, -7], (count, 1)), biases or [NO_BIAS] * count
    masks = allowed and Masks(list(allowed), np.stack([mask(ids, vocab) for ids in allowed.values()]))
    tables = upload_requests(
        device, tokens, samplings[::-1], biases[::-1], masks, prompt_len=prompt_len, vocab=vocab
    )
    # A sample's index, its row and its slot all differ: the slots are in reverse, and a span starts at 0.
    spans = [Span(slot, 0, position + 1, 1) for slot in reversed(range(count))]
    batch = padded_batch(device, spans, device.attention_work, 1)
    for _ in range(2):  # the second time relies on the counters and histograms that the first one reset
        samples, plain = upload(device, np.zeros(count, SAMPLE)), all(map(is_plain, samplings))
        device.sample(batch, tables, upload(device, rows), samples, known=known or vocab, plain=plain)
    return device.read(samples), device.read(tables.tokens)[::-1]


def mask(ids, vocab):
    return np.packbits(np.isin(np.arange(32 * mask_words(vocab)), ids), bitorder="little").view(np.int32)


def random_logits(seed, vocab=VOCAB, spread=3):
    return spread * np.random.default_rng(seed).standard_normal(vocab, np.float32)


def log_softmax(logits):
    return logits.astype(np.float64) - np.logaddexp.reduce(logits.astype(np.float64))


def distribution(logits, sampling):
    """Each filter in turn on the sorted probabilities, as transformers defines them."""
    order = np.argsort(-logits)
    p = np.exp(log_softmax(logits[order].astype(np.float64) / sampling.temperature))
    if sampling.top_k:
        p[sampling.top_k :] = 0
    p[(np.cumsum(p) - p) / p.sum() >= sampling.top_p] = 0
    p[p < sampling.min_p * p[0]] = 0
    return (p / p.sum())[np.argsort(order)]


@every_sampler
def test_greedy_with_log_probabilities(kind):
    logits = random_logits(0) + 1000
    order = np.argsort(-logits, kind="stable")
    logits[[order[0] % 512 + 512, order[0] % 512 + 1024]] = logits[order[1]]  # ties within one thread's share
    order, wanted = np.argsort(-logits, kind="stable"), log_softmax(logits)
    greedy = [
        Sampling(temperature=0, top_p=0.1, top_logprobs=20),
        Sampling(temperature=1e-30),
        Sampling(top_k=1),
        Sampling(top_p=0),
    ]
    samples, tokens = sample(kind, logits, greedy)
    assert (samples["token"] == order[0]).all()
    assert tokens.tolist() == [[0, 0, order[0]]] * 4
    np.testing.assert_allclose(samples["logprob"], wanted[order[0]], atol=1e-5)
    assert samples["top_tokens"][0].tolist() == order[:20].tolist()
    np.testing.assert_allclose(samples["top_logprobs"][0], wanted[order[:20]], atol=1e-5)
    assert samples["top_logprobs"][0, 0] == samples["logprob"][0]


@every_sampler
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 4},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 2, "top_k": 6, "top_p": 0.8},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(kind, filters):
    logits, draws = random_logits(1, vocab=12, spread=1), 400
    samples, _ = sample(kind, logits, [Sampling(seed=seed, **filters) for seed in range(draws)])
    p, counts = distribution(logits, Sampling(**filters)), np.bincount(samples["token"], minlength=12)
    assert not counts[p == 0].any()
    assert counts[p > 0.03].all()
    assert (np.abs(counts - draws * p) <= 4 * np.sqrt(draws * p * (1 - p)) + 1).all()


@every_sampler
@pytest.mark.parametrize("filters", [{"top_k": 5}, {"top_p": 0.5}, {"top_k": 8, "top_p": 0.6}], ids=str)
def test_the_cutoff_falls_between_close_neighbours_in_different_slices(kind, filters):
    logits = random_logits(2) - 40
    logits[np.arange(10) * 997] = np.arange(10) * 1e-4  # all in one coarse bin
    samples, _ = sample(kind, logits, [Sampling(seed=seed, **filters) for seed in range(40)])
    assert set(samples["token"]) == set(np.flatnonzero(distribution(logits, Sampling(**filters))))


@pytest.mark.parametrize("kind", EMULATED[:2])
def test_a_seed_draws_the_same_token_on_every_device(kind):
    rng = np.random.default_rng(3)
    samplings = [
        Sampling(
            temperature=rng.uniform(0.5, 3),
            top_k=int(rng.choice([0, 2, 50, 3000, 10**12])),
            top_p=rng.choice([1, 0.3, 0.9, 0.999]),
            min_p=rng.choice([0, 1e-3]),
            seed=int(rng.integers(2**64, dtype=np.uint64)),
        )
        for _ in range(40)
    ]
    logits = np.stack([random_logits(seed) for seed in range(40)])
    got, wanted = (sample(each, logits, samplings)[0]["token"] for each in (kind, "cpu"))
    assert got.tolist() == wanted.tolist()


@every_sampler
def test_a_draw_depends_on_the_position_and_not_on_the_row(kind):
    logits, samplings = random_logits(4, vocab=500, spread=0.1), [Sampling(seed=0)] * 3
    first, second = (sample(kind, logits, samplings, history=[0] * length)[0]["token"] for length in (2, 3))
    assert len(set(first)) == len(set(second)) == 1
    assert first[0] != second[0]


@every_sampler
@pytest.mark.parametrize(
    ("penalties", "shift", "winner"),
    [
        ({}, 0, 8500),
        ({"repetition_penalty": 1.3}, 0, 7),  # 10, 9.5 and 9 all fall below 8
        ({"repetition_penalty": 1.05}, 0, 8500),
        ({"repetition_penalty": 1.3}, -20, 7),  # a negative logit is multiplied
        ({"presence_penalty": 0.6}, 0, 8500 - 4096 * 2),  # once however often, and never for the prompt
        ({"presence_penalty": 0.4}, 0, 8500),
        ({"frequency_penalty": 0.2}, 0, 8500 - 4096 * 2),
        ({"frequency_penalty": 0.15}, 0, 8500),
    ],
)
def test_penalties(kind, penalties, shift, winner):
    logits = np.zeros(VOCAB, np.float32)
    logits[[8500, 308, 5000, 7]] = 10, 9.5, 9, 8
    history = [308, 8500, 8500, 5000, 8500, 8500]
    samples, _ = sample(
        kind, logits + shift, [Sampling(temperature=0, **penalties)], history=history, prompt_len=2
    )
    assert samples["token"][0] == winner
    assert samples["logprob"][0] == pytest.approx(log_softmax(logits)[winner], abs=1e-5)


@every_sampler
def test_a_token_with_no_text_is_never_sampled(kind):
    logits = random_logits(5)
    logits[4000:] += 20
    samplings = [Sampling(temperature=0, top_logprobs=5), Sampling(), Sampling(top_k=3, top_p=0.9)]
    samples, _ = sample(kind, logits, samplings, known=4000)
    assert samples["token"].max() < 4000
    assert samples["top_tokens"][0, :5].tolist() == np.argsort(-logits[:4000])[:5].tolist()
    np.testing.assert_allclose(samples["logprob"], log_softmax(logits)[samples["token"]], atol=1e-4)


@every_sampler
def test_inside_the_prompt_the_next_token_is_scored_and_kept(kind):
    logits = random_logits(6)
    samples, tokens = sample(
        kind, logits, [Sampling(top_k=2)], history=[1, 8999, 3], prompt_len=3, position=0
    )
    assert (samples["token"][0], tokens.tolist()) == (8999, [[1, 8999, 3, -7]])
    assert samples["logprob"][0] == pytest.approx(log_softmax(logits)[8999], abs=1e-5)


@every_sampler
def test_the_last_position_of_a_session_writes_to_no_other_slot(kind):
    _, tokens = sample(kind, random_logits(7, 50), [Sampling()] * 2, history=[1], position=1)
    assert tokens.tolist() == [[1, -7]] * 2


@every_sampler
@pytest.mark.parametrize("spoiled", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_fail_their_row_alone(kind, spoiled):
    logits = np.tile(random_logits(8), (4, 1))
    logits[0, 8000] = logits[2, :] = spoiled
    samples, tokens = sample(
        kind, logits, [Sampling(temperature=0)] * 2 + [Sampling(top_k=2, top_logprobs=2)] * 2
    )
    assert samples["token"][[0, 2]].tolist() == [NOT_FINITE] * 2
    assert tokens[[0, 2], -1].tolist() == [0, 0]
    assert samples["token"][1] == samples["top_tokens"][3, 0] == logits[1].argmax()


@every_sampler
def test_equal_logits_tie_to_the_lowest_id_and_pass_a_filter_together(kind):
    logits = np.zeros(VOCAB, np.float32)
    logits[0], logits[3100:] = -2, -1  # the tied best have 59% of the mass, all in one bin
    samples, _ = sample(
        kind, logits, [Sampling(temperature=0), *(Sampling(top_p=0.5, seed=n) for n in range(15))]
    )
    assert samples["token"][0] == 1
    assert 2048 < samples["token"].max() < 3100


@every_sampler
def test_a_tiny_temperature_is_greedy_and_filters_that_are_off_change_no_draw(kind):
    logits = random_logits(9, spread=1)
    cold = [Sampling(temperature=1e-4), Sampling(temperature=1e-30, top_k=50, top_p=0.9)]
    cold.append(Sampling(temperature=0, top_k=50, top_p=0.9, min_p=0.1, seed=5))
    off = [Sampling(top_k=k, top_p=1) for k in (0, -1, -(10**12), VOCAB, VOCAB + 1)]
    tokens = sample(kind, logits, cold + off)[0]["token"].tolist()
    assert tokens[:3] == [logits.argmax()] * 3
    assert tokens[3:] == [tokens[3]] * 5 != [logits.argmax()] * 5


@every_sampler
def test_masked_rows_share_a_batch_and_each_is_as_if_alone_with_only_its_tokens(kind):
    logits = random_logits(10)
    samplings = [
        Sampling(temperature=0),
        Sampling(seed=1),
        Sampling(seed=2),
        Sampling(top_k=3, top_p=0.9),
    ] * 2
    allowed = {4: range(31, 9000, 32), 0: [5, VOCAB - 1], 1: range(4000, 4200), 3: range(1, VOCAB, 2), 7: [8]}
    samples, _ = sample(kind, logits, samplings, allowed=allowed)
    for index, sampling in enumerate(samplings):
        only = np.where(np.isin(np.arange(VOCAB), allowed.get(index, range(VOCAB))), logits, -1e4)
        assert samples["token"][index] == sample("cpu", only, [sampling])[0]["token"][0]
    np.testing.assert_allclose(samples["logprob"], log_softmax(logits)[samples["token"]], atol=1e-4)


@every_sampler
def test_a_bias_is_added_to_the_logits_and_left_out_of_the_log_probabilities(kind):
    logits, rng = random_logits(11), np.random.default_rng(0)
    ids, values = rng.permutation(VOCAB)[:MAX_BIASES], rng.uniform(-9, 9, MAX_BIASES).astype(np.float32)
    ids[-1], values[-1] = logits.argmin(), np.ptp(logits) + 9
    samplings = [Sampling(temperature=0), *(Sampling(temperature=2, seed=seed) for seed in range(4))]
    bias, moved = Bias(dict(zip(ids.tolist(), values.tolist(), strict=True))), logits.copy()
    moved[ids] += values
    samples, _ = sample(kind, logits, [*samplings, samplings[0]], biases=[bias] * 5 + [NO_BIAS])
    assert samples["token"].tolist() == [*sample("cpu", moved, samplings)[0]["token"], logits.argmax()]
    assert samples["token"][0] == logits.argmin()
    np.testing.assert_allclose(samples["logprob"], log_softmax(logits)[samples["token"]], atol=1e-4)


@every_sampler
def test_a_ban_beats_any_bias_until_the_answer_is_long_enough(kind):
    logits = random_logits(12)
    first, second, third = np.argsort(-logits)[:3].tolist()
    biases = [Bias({first: 1e300}, (second, first), least) for least in (2, 3)]
    samples, _ = sample(kind, logits, [Sampling(temperature=0)] * 2, history=[0] * 3, biases=biases)
    assert samples["token"].tolist() == [first, third]


@every_sampler
def test_tokens_that_a_draft_model_lacks_are_ignored_and_reach_no_other_row(kind):
    logits = random_logits(12)
    logits[[5, 6]] = 20, 19
    beyond = VOCAB + 1 + 5  # in the last slice. In memory, it is the next row's best token.
    biases = [Bias({beyond: -50, beyond + 1: 50, 6: 2}, (beyond,), 9), NO_BIAS] * 2
    samplings = [Sampling(1.1, 0.1, 0.1, temperature=0.01)] * 4
    samples, _ = sample(kind, logits, samplings, history=[beyond] * 3, biases=biases)
    assert samples["token"].tolist() == [6, 5, 6, 5]


@every_sampler
def test_a_row_with_no_token_left_fails_alone_and_a_prompt_ignores_its_mask(kind):
    logits, samplings = (
        random_logits(13),
        [Sampling(temperature=0), Sampling(top_p=0.5), Sampling(), Sampling()],
    )
    allowed, biases = {0: [], 1: [7], 2: [VOCAB - 1], 3: [7]}, [NO_BIAS, Bias({}, (7,), 9), NO_BIAS, NO_BIAS]
    samples, tokens = sample(kind, logits, samplings, known=VOCAB - 1, allowed=allowed, biases=biases)
    assert (samples["token"].tolist(), tokens[:, -1].tolist()) == ([NO_TOKEN] * 3 + [7], [0, 0, 0, 7])
    samples, _ = sample(
        kind, logits, samplings[:1], history=[1, 2], prompt_len=2, position=0, allowed={0: []}
    )
    assert samples["token"].tolist() == [2]
