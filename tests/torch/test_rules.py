"""rule, and the rules for torchvision."""

import pytest
import torch
from torch import Tensor
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator

import reprosum as rs
import reprosum.torch as rt


@torch.library.custom_op("tests::smooth", mutates_args=())
def smooth(x: Tensor, width: int = 2) -> Tensor:
    return x.unfold(-1, width, 1).sum(-1)


def test_a_rule_stands_in_for_its_op_in_the_mode_alone():
    x = torch.tensor([1e8, 1.0, -1e8, 2.0], requires_grad=True)
    with pytest.raises(NotImplementedError, match=r"rule\(\)"), rt.reproducible():
        smooth(x, 3)
    widths = []

    @rt.rule(smooth)
    def _(x, width):
        widths.append(width)
        return x.unfold(-1, width, 1).sum(-1)

    with rt.reproducible() as mode:
        (out := smooth(x, 3)).sum().backward()
        with torch.inference_mode():
            smooth(x)
        assert "tests.smooth" in str(mode.report())
    assert (out[0], x.grad.tolist(), widths) == (1, [1, 2, 2, 1], [3, 2])
    assert smooth(x, 3)[0] != 1 and len(widths) == 2
    rt.rule("tests::smooth")(lambda x, width: smooth(x, width))
    with pytest.raises(RuntimeError, match="must stand in for it"), rt.reproducible():
        smooth(x)


def test_a_parameter_that_a_rule_uses_gets_its_exact_gradient_in_any_split():
    torch.library.define("tests::scale", "(Tensor x, Tensor by) -> Tensor")
    rt.rule("tests::scale")(lambda x, by: x * by)
    weight = torch.ones((), requires_grad=True)
    with rt.reproducible(), rt.global_batch([weight]) as batch:
        for part in [1e8, 3.0], [-1e8]:
            batch.backward(torch.ops.tests.scale(torch.tensor(part), weight))
    assert weight.grad == 1


@pytest.mark.parametrize(
    ("op", "error", "text"),
    [
        ("aten::sum", ValueError, "covers .* already"),
        (torch.ops.aten.add.Tensor, ValueError, "covers .* already"),
        ("aten::linear", ValueError, "covers .* already"),
        ("torchvision::nms", ValueError, "covers .* already"),
        ("tests::missing", ValueError, "there is no op"),
        ("smooth", ValueError, "mylib::smooth"),
        (torch.sum, TypeError, "must be an op or its name"),
    ],
)
def test_bad_ops(op, error, text):
    with pytest.raises(error, match=text):
        rt.rule(op)


def boxes(count, side=20):
    corners = torch.rand(count, 2) * side - 3
    return torch.cat([corners, corners + torch.rand(count, 2) * side / 2], 1)


@pytest.mark.parametrize("count", [0, 1, 60, 1500])
def test_nms_keeps_torchvisions_boxes(count):
    torch.manual_seed(count)
    given, classes = (boxes(count), torch.rand(count)), torch.randint(3, (count,))
    calls = lambda: [ops.nms(*given, 0.4), ops.batched_nms(*given, classes, 0.4)]  # noqa: E731
    with rt.reproducible():
        got = calls()
    torch.testing.assert_close(got, calls())


def with_gradients(function, *given):
    given = [x.clone().requires_grad_() for x in given]
    out = function(*given)
    weights = torch.arange(out.numel()).view(out.shape) % 7 - 3
    return out, *torch.autograd.grad(out, given, weights.to(out.dtype))


def assert_agrees_with_torchvision(function, *given):
    with rt.reproducible():
        got = with_gradients(function, *given)
    torch.testing.assert_close(got, with_gradients(function, *given))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("count", "ratio"), [(30, -1), (30, 2), (0, 2)])
def test_roi_align(aligned, count, ratio):
    torch.manual_seed(0)
    rois = torch.cat([torch.randint(2, (count, 1)), boxes(count)], 1).double()
    assert_agrees_with_torchvision(
        lambda x: ops.roi_align(x, rois, (2, 3), 0.5, ratio, aligned),
        torch.randn(2, 3, 7, 9).double(),
    )


def test_roi_aligns_gradient_does_not_follow_the_order_of_the_rois():
    torch.manual_seed(0)
    x, rois = torch.randn(1, 3, 7, 9, requires_grad=True), boxes(50, 8)

    def gradient(rois):
        return torch.autograd.grad(ops.roi_align(x, [rois], 3).sum(), x)[0]

    assert not torch.equal(gradient(rois), gradient(rois.flip(0)))
    with rt.reproducible():
        assert torch.equal(gradient(rois), gradient(rois.flip(0)))


@pytest.mark.parametrize("has_mask", [False, True])
def test_deform_conv2d(has_mask):
    torch.manual_seed(0)
    shapes = [(2, 6, 7, 8), (2, 36, 4, 6), (4, 3, 3, 2), (4,), (2, 18, 4, 6)][: 4 + has_mask]

    def convolve(x, offset, weight, bias, mask=None):
        return ops.deform_conv2d(x, 2 * offset, weight, bias, (2, 1), (1, 0), (1, 2), mask)

    assert_agrees_with_torchvision(convolve, *(torch.randn(x).double() for x in shapes))


def mask_r_cnn():
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 4), ops.FrozenBatchNorm2d(8))
    backbone.out_channels, heads = 8, detection.mask_rcnn
    return detection.MaskRCNN(
        backbone,
        min_size=40,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((8, 16),), ((0.5, 1.0),)),
        rpn_post_nms_top_n_train=30,
        box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 2),
        box_head=detection.faster_rcnn.TwoMLPHead(72, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
        box_score_thresh=0,
        mask_roi_pool=ops.MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=heads.MaskRCNNHeads(8, [8], 1),
        mask_predictor=heads.MaskRCNNPredictor(8, 8, 3),
    )


def trained_mask_r_cnn(threads):
    rs.set_num_threads(threads)
    with rt.reproducible():
        torch.manual_seed(0)
        model, images = mask_r_cnn(), [torch.rand(3, 36, 44), torch.rand(3, 41, 40)]
        first, optimiser = rt.fingerprint(model), torch.optim.SGD(model.parameters(), 0.01)
        targets = [
            {
                "boxes": boxes(2, 18) + 4,
                "labels": torch.tensor([1, 2]),
                "masks": (x[:2] > 0.5).byte(),
            }
            for x in images
        ]
        for _ in range(2):
            optimiser.zero_grad()
            sum(model(images, targets).values()).backward()
            optimiser.step()
        assert all(x.grad.isfinite().all() and x.grad.any() for x in model.parameters())
        found = model.eval()(images)
        assert len(found[0]["masks"]) and rt.fingerprint(model) != first
    return rt.fingerprint([model, found])


def test_a_mask_r_cnn_trains_and_detects_to_the_stored_hash():
    assert {trained_mask_r_cnn(1), trained_mask_r_cnn(2)} == {
        "655cc74ec4eb6a86807abbba5dfe3a56595f70953ba2c15578ff070f48027e1f"
    }
