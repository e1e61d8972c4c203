import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from widening import assert_same_error, integers, layout, widening

from goptim._patch.products.tiles import Sizes, tiling
from goptim._runtime import torch_isa
from support import NARROW, assert_same

BF16 = torch.bfloat16
SIDE = 128  # two such matrices are past the size that is left to torch


def operand(data, shape, dtype):
    order = data.draw(st.permutations(range(len(shape))))
    match data.draw(st.sampled_from(["dense", "sliced", "expanded"])):
        case "sliced":
            return integers([size * 2 + 1 for size in shape], dtype, order)[(slice(1, None, 2),) * len(shape)]
        case "expanded":
            return integers([1, *shape[1:]], dtype, order).expand(shape)
    return integers(shape, dtype, order)


@settings(max_examples=80)
@given(st.data())
def test_a_product_is_the_exact_one_rounded_once_in_torchs_layout(set_threads, data):
    set_threads(data.draw(st.sampled_from([1, 2, 3])))
    name = data.draw(st.sampled_from(["mm", "bmm", "addmm", "baddbmm", "addbmm"]))
    dtype = data.draw(st.sampled_from(NARROW))
    rows, depth, columns = (data.draw(st.integers(SIDE, SIDE + 9)) for _ in range(3))
    batch = [data.draw(st.integers(1, 3))] if "bmm" in name else []
    shape = [rows, columns] if name == "addbmm" else [*batch, rows, columns]
    operands = [operand(data, [*batch, rows, depth], dtype), operand(data, [*batch, depth, columns], dtype)]
    form = data.draw(st.sampled_from(["new", "empty out", "out", *["in place"] * ("add" in name)]))
    factors = {}
    if "add" in name:
        operands.insert(0, operand(data, data.draw(st.sampled_from([shape, [columns], [rows, 1]])), dtype))
        factors = {"beta": data.draw(st.sampled_from([1, 0, -2, 0.5])), "alpha": data.draw(st.sampled_from([1, 0.25]))}
    order = data.draw(st.permutations(range(len(shape))))

    def multiply():
        out = torch.empty(0, dtype=dtype) if form == "empty out" else integers(shape, dtype, order)
        if form == "in place":
            return getattr(out.copy_(operands[0]), f"{name}_")(*operands[1:], **factors)
        result = getattr(torch, name)(*operands, **factors, out=None if form == "new" else out)
        assert (result is out) == (form != "new")
        return result

    with widening(calls=1, panel=data.draw(st.sampled_from([2000, 9000, 40_000, 1 << 20]))):
        got = multiply()
    assert_same(got, getattr(torch, name)(*(tensor.double() for tensor in operands), **factors).to(dtype))
    assert layout(got) == layout(multiply())


@settings(max_examples=60)
@given(st.data())
def test_a_product_that_is_left_to_torch_is_rounded_once_too(data):
    dtype, batch = data.draw(st.sampled_from(NARROW)), data.draw(st.sampled_from([[], [2]]))
    rows, depth, columns = data.draw(st.sampled_from([(3, 40, 2), (1, 500, 60), (60, 500, 1), (20, 90, 20)]))
    shapes = [*batch, rows, columns], [*batch, rows, depth], [*batch, depth, columns]
    operands = [operand(data, shape, dtype) for shape in shapes]
    add = torch.baddbmm if batch else torch.addmm
    with widening(calls=0):
        assert_same(add(*operands), add(*(tensor.double() for tensor in operands)).to(dtype))


@given(st.tuples(*[st.integers(1, 5000)] * 4), st.booleans(), st.integers(1, 64), st.integers(64, 1 << 17))
def test_every_face_of_a_tile_fits_its_panel_which_is_bounded(sizes, is_summed, threads, most):
    (items, rows, columns, depth), workers, panel = tiling(Sizes(*sizes), is_summed, threads, most)
    assert 0 < items * max(rows * columns, rows * depth, depth * columns) <= panel < most + 16
    assert min(items, rows, columns, depth, workers) > 0
    assert workers <= threads
    assert items == 1 or not is_summed


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("side", [7, 8, 9, 31, 32, 33, 75])
@pytest.mark.parametrize("by_torchs_copy", [False, True])
def test_every_finite_value_is_widened_exactly_in_runs_of_any_length(monkeypatch, dtype, side, by_torchs_copy):
    if by_torchs_copy:
        monkeypatch.setattr(torch_isa, "uses_avx2", lambda: False)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num(0)
    matrix = values.repeat(2)[: (2**16 // side + 1) * side].view(-1, side)
    with widening(calls=2):
        assert_same(matrix @ torch.eye(side, dtype=dtype), matrix)
        assert_same(torch.eye(side, dtype=dtype) @ matrix.T, matrix.T)


@pytest.mark.parametrize("use_gelu", [False, True])
def test_a_fused_activation_follows_the_product(use_gelu):
    operands = integers([SIDE], BF16), integers([SIDE, SIDE], BF16), integers([SIDE, SIDE], BF16) / 256
    with widening(calls=1, panel=4000):
        got = torch._addmm_activation(*operands, use_gelu=use_gelu)
    assert_same(got, torch._addmm_activation(*operands, use_gelu=use_gelu))


def test_an_addend_with_a_factor_of_zero_is_not_read():
    matrix = integers([SIDE, SIDE], BF16)
    with widening(calls=2):
        assert_same(torch.addmm(torch.full_like(matrix, torch.nan), matrix, matrix, beta=0), matrix @ matrix)


def test_fp16_overflows_only_if_the_whole_sum_does():
    left = torch.tensor([60000, 60000, -60000, -59968]).repeat_interleave(SIDE).expand(SIDE, -1).half()
    with widening(calls=1, panel=4000):
        assert (left @ torch.ones(4 * SIDE, SIDE).half()).unique().tolist() == [32 * SIDE]


def square(dtype=BF16):
    return torch.ones(SIDE, SIDE, dtype=dtype)


def write_over_its_own_addend():
    memory = torch.ones(SIDE + 1, SIDE, dtype=BF16)
    torch.addmm(memory[1:], square(), square(), out=memory[:-1])


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.mm(square(), square()[1:]),
        lambda: torch.mm(square(), square(torch.float32)),
        lambda: torch.mm(square(), square(torch.float16)),
        lambda: torch.mm(square()[None], square()),
        lambda: torch.mm(square(), square(), out=square(torch.float32)),
        lambda: torch.bmm(square().expand(2, -1, -1), square().expand(3, -1, -1)),
        lambda: torch.addmm(square()[0, 1:], square(), square()),
        lambda: torch.addmm(square()[None], square(), square()),
        lambda: torch.addmm(square(torch.float32), square(), square()),
        lambda: torch.addmm(square(), square(), square(), alpha=1j),
        lambda: square()[0].addmm_(square(), square()),
        lambda: square()[:1].expand(SIDE, -1).addmm_(square(), square()),
        lambda: torch.mm(square().requires_grad_(), square(), out=square()),
        write_over_its_own_addend,
    ],
)
def test_a_bad_call_gets_torchs_error(call):
    assert_same_error(call)


def test_an_out_of_the_wrong_shape_is_resized_with_torchs_warning():
    with widening(calls=0), pytest.warns(UserWarning, match="was resized"):
        assert_same(torch.mm(square(), square(), out=torch.ones(3, dtype=BF16)), square() * SIDE)


def test_empty_and_small_products_and_other_dtypes_are_torchs():
    with widening(calls=0):
        assert_same(torch.addmm(square(), square()[:, :0], square()[:0]), square())
        assert (square()[:0] @ square().repeat(1, 4)).shape == (0, 4 * SIDE)
        assert (square()[:4, :4] @ square()[:4, :4]).unique().tolist() == [4]
        for dtype in (torch.float32, torch.float64, torch.int32, torch.complex64):
            assert_same(square(dtype) @ square(dtype), square(dtype) * SIDE)


def test_a_negated_view_keeps_its_sign():
    with widening(calls=1):
        assert_same(torch._neg_view(square()) @ square(), square() * -SIDE)


def test_writing_in_place_counts_as_one_change_for_autograd():
    out = square()
    with widening(calls=1, panel=4000):
        out.addmm_(square(), square())
    assert out._version == 1
