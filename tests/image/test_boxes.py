import cv2
import numpy as np
import pytest

import pumice
from pumice import image
from tests.support.pictures import assert_near, on


def detections(count, seed=0):
    rng = np.random.default_rng([count, seed])
    starts, sides = rng.uniform(0, 100, (count, 2)), rng.uniform(5, 40, (count, 2))
    boxes = np.hstack([starts, starts + sides]).astype(np.float32)
    return boxes, rng.uniform(0.01, 1, count).astype(np.float32), rng.integers(0, 3, count)


def rectangles(boxes):
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(float).tolist()


def opencv(boxes, scores, classes, least=0.0):
    kept = cv2.dnn.NMSBoxesBatched(rectangles(boxes), scores.tolist(), classes.tolist(), least, 0.4)
    return np.array(kept, np.int64)


def padded(kept, limit):
    return np.concatenate([kept, np.full(limit, -1)])[:limit]


def test_box_iou_counts_pixels(gpu):
    boxes = np.array([[0, 0, 4, 4], [2, 1, 7, 5], [4, 0, 6, 2], [3, 3, 3, 3], [5, 5, 1, 1]])
    masks = np.zeros((len(boxes), 8, 8), bool)
    for mask, (left, top, right, bottom) in zip(masks, boxes, strict=True):
        mask[top:bottom, left:right] = True
    shared, either = (f(masks[:, None], masks[1:]).sum((2, 3)) for f in (np.minimum, np.maximum))
    expected = np.float32(shared / np.maximum(either, 1))
    assert_near(image.box_iou(on(gpu, boxes), boxes[1:]), expected, 1e-6)
    assert_near(image.box_iou(np.float16([boxes * 256] * 2), boxes[1:] * 256), [expected] * 2, 1e-6)


@pytest.mark.parametrize("count", [0, 1, 2, 65, 400])
def test_suppression_agrees_with_opencv(count):
    boxes, scores, classes = detections(count)
    given = on("cpu", boxes), scores, 0.4
    assert_near(image.nms(*given), opencv(boxes, scores, classes * 0))
    options = {"classes": classes + 2**40, "score_threshold": 0.3}
    expected = opencv(boxes, scores, classes, 0.3)
    for limit in (0, 1, 20, 300):
        assert_near(image.nms(*given, limit=limit, **options), expected[:limit])
        assert_near(image.nms_padded(*given, limit, **options), padded(expected, limit))


def test_nms_on_the_gpu(gpu):
    boxes, scores, classes = detections(150)
    result = image.nms(on(gpu, boxes), scores, 0.4, classes=classes)
    assert result.device == gpu
    assert_near(result, opencv(boxes, scores, classes))


def test_a_batch_under_jit_on_the_gpu(gpu):
    batch = [detections(12, seed) for seed in range(2)]
    boxes, scores, classes = (on(gpu, np.stack(parts)) for parts in zip(*batch, strict=True))
    suppress = pumice.jit(image.nms_padded)
    for least in (0.1, 0.7):
        result = suppress(boxes, scores, 0.4, 6, classes=classes, score_threshold=least)
        assert_near(result, [padded(opencv(*one, least), 6) for one in batch])


def test_ties_and_scores_that_are_not_finite():
    boxes = on("cpu", [[0, 0, 2, 2], [0, 0, 2, 2], [5, 5, 6, 6], [7, 7, 8, 8], [9, 9, 9, 9]])
    scores = np.float32([0.5, 0.5, np.nan, -np.inf, np.inf])
    assert image.nms(boxes, scores, 0.5).tolist() == [4, 0, 3]
    assert image.nms_padded(boxes, scores, 0.5, 4).tolist() == [4, 0, 3, -1]
    assert image.nms(boxes, scores, 1).tolist() == [4, 0, 1, 3]
    assert image.nms(boxes, np.uint8([1, 1, 0, 9, 2]), 0).tolist() == [3, 4, 0, 2]


def test_nms_under_jit_names_the_way_out():
    with pytest.raises(pumice.Error, match=r"nms: .*nms_padded"):
        pumice.jit(image.nms)(*detections(3)[:2], 0.5)
