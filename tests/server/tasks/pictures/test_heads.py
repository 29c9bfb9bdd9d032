import cv2
import numpy as np
import pytest

from opweave_server.tasks.pictures.geometry import Geometry, Stretch
from opweave_server.tasks.pictures.heads import class_map


@pytest.mark.parametrize("size", [(1, 1), (5, 4), (333, 77), (1900, 700)])
def test_a_mask_is_the_best_class_of_logits_that_opencv_resized(size):
    logits = np.random.default_rng(0).standard_normal((9, 12, 4), np.float32).cumsum(axis=1)
    expected = cv2.resize(logits, size).argmax(axis=2)
    assert np.mean(class_map(logits, Geometry(Stretch((48, 36)), "bilinear").place(size)) != expected) < 1e-4
