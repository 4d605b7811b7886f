"""An optimised stack gives the stock model's values on the real tokens, and computes nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import outcomes, replays
from stack_cases import CASES, WIDTH, assert_close, batch_of, bert, is_real, real_part, step, twins
from torch.utils.flop_counter import FlopCounterMode

import attnlayers as al
from attnlayers.execution._buckets import bucket, length_bucket

pytestmark = pytest.mark.usefixtures("exact_convolutions")
PADDED = [name for name in CASES if name != "whisper"]


def assert_optimised(model):
    assert outcomes(model) and not [outcome for outcome in outcomes(model) if "as before" in outcome]


@pytest.mark.parametrize("name", PADDED)
def test_training_and_evaluation_equal_the_stock_model(name):
    case = CASES[name]
    stock, model = twins(case.build)
    for is_training, lengths in ((True, [9, 2, 8, 5]), (True, [1, 7]), (False, [3, 11, 10])):
        batch = batch_of(case, lengths)
        assert_close(*(step(case, each.train(is_training), *batch) for each in (model, stock)))
    assert_optimised(model)


@pytest.mark.parametrize("name", CASES)
def test_replayed_steps_equal_the_stock_model(name, replaying):
    case = CASES[name]
    stock, model = twins(case.build, replaying)
    for lengths in ([9, 2, 5], [3, 8, 6], [4, 10, 1]):
        batch = batch_of(case, lengths, replaying)
        assert_close(*(step(case, each.train(), *batch) for each in (model, stock)), replaying)
    with torch.inference_mode():
        for lengths in ([7, 7], [2, 6, 9], [10, 1, 3]):
            batch = batch_of(case, lengths, replaying)
            assert_close(*(real_part(case, each.eval(), *batch) for each in (model, stock)), replaying)
    assert replays(model) == 4, al.describe(model)


@pytest.mark.parametrize("name", PADDED)
def test_padding_comes_out_as_zeros_and_reaches_nothing(name, device):
    case = CASES[name]
    model = twins(case.build, device)[1].eval().requires_grad_(False)
    x, lengths = batch_of(case, [9, 2, 5], device)
    alone = real_part(case, model, x[1:2, : lengths[1]], lengths[1:2])
    x[~is_real(lengths, x.shape[1])] = torch.nan
    x[0, 1, 0] = torch.inf
    out, lengths = case.run(model, x, lengths)
    assert not out[~is_real(lengths, out.shape[1])].any()
    assert out[0].isnan().all() and out[2, : lengths[2]].isfinite().all() == (name != "decoder")  # its memory is x[0]
    assert_close(out[1, : lengths[1]], alone, device)


@pytest.mark.parametrize("name", PADDED)
def test_without_skipping_the_padded_positions_keep_their_values(name, replaying):
    case = CASES[name]
    stock, model = twins(case.build, replaying, skip_padding=False)
    stock = al.convert(stock)  # which defines a row that sees no key
    for lengths in ([9, 2, 5], [3, 8, 6]):
        batch = batch_of(case, lengths, replaying)
        with torch.no_grad():
            assert_close(*(case.run(each, *batch) for each in (model, stock)), replaying)
    assert replays(model) == 1, al.describe(model)


LENGTHS = st.lists(st.integers(0, 12), min_size=3, max_size=3)
PATTERNS = st.sampled_from(
    [
        *(al.Causal(), al.Causal(-2), al.Window(2, 3), al.Window(0, 1, offset=[3, -1, 0]), al.Chunked(3, 1)),
        *(al.Window(1, 1) | al.Global(2, 1), (al.Window(2, 0) | al.Global(1)) & al.Causal(), al.Window(None, None)),
    ]
)


@pytest.mark.parametrize("name", ["rotary", "conformer"])
@settings(max_examples=30)
@given(keys=LENGTHS, queries=st.none() | LENGTHS, side=st.sampled_from(["left", "right"]), pattern=PATTERNS)
def test_any_mask_of_intervals_is_packed(name, keys, queries, side, pattern):
    stock, model = twins(CASES[name].build)
    x, mask = torch.randn(3, 12, WIDTH, dtype=torch.float64), pattern & al.Padding(keys, queries, side)
    lengths = torch.tensor(keys).maximum(torch.tensor(queries or keys))
    kept = is_real(lengths, 12) if side == "right" else is_real(lengths, 12).flip(1)
    assert_close(model(x, mask=mask), stock(x, mask=mask) * kept[:, :, None])
    assert_optimised(model)


@pytest.mark.parametrize("name", ["torch.nn", "bert"])
@pytest.mark.parametrize("skip_padding", [True, False])
def test_a_padding_mask_may_have_holes(name, skip_padding, replaying):
    stock, model = twins(CASES[name].build, replaying, skip_padding=skip_padding)
    for _ in range(2):
        x, real = batch_of(CASES[name], [9, 9, 9], replaying)[0], torch.rand(3, 9, device=replaying) < 0.6
        real[:, 4] = True
        options = {"inputs_embeds": x, "attention_mask": real} if name == "bert" else {"src_key_padding_mask": ~real}
        got, exact = (each(**options)[0] if name == "bert" else each(x, **options) for each in (model, stock))
        assert_close(got, exact * real[:, :, None] if skip_padding else exact, replaying)
    assert replays(model) == 1


@pytest.mark.parametrize(
    "family",
    ["Camembert", "Data2VecText", "DistilBert", "Electra", "Ernie", "Roberta", "RobertaPreLayerNorm", "XLMRobertaXL"],
)
def test_the_other_bert_style_families(family):
    stock, model = twins(lambda: bert(family).eval())
    tokens, real = torch.randint(2, 20, (3, 7)), is_real(torch.tensor([7, 2, 4]), 7)
    assert_close(*(each(tokens, attention_mask=real)[0][real] for each in (model, stock)))
    assert_optimised(model)


@pytest.mark.parametrize("name", ["encoder", "torch.nn", "nemo transformer", "bert"])
def test_the_work_follows_the_real_tokens(name):
    def products(model):
        with FlopCounterMode(display=False) as counter:
            CASES[name].run(model, *batch_of(CASES[name], [20, 2, 2, 4, 2]))
        return counter.get_flop_counts()["Global"][torch.ops.aten.addmm]

    stock, model = twins(CASES[name].build)
    assert products(model) < 0.32 * products(al.convert(stock))


@given(count=st.integers(1, 10**6), for_graph=st.booleans())
def test_a_bucket_holds_its_count_with_little_to_spare(count, for_graph):
    size = bucket(count, for_graph)
    assert count <= size < max(count + 64, count * (1.25 if for_graph else 1.04)) and bucket(size, for_graph) == size
    assert size <= bucket(count, True) <= bucket(count + 1, True) and length_bucket(count) >= count


def test_buckets_are_few():
    assert len({bucket(count, True) for count in range(1, 2**14)}) <= 28
