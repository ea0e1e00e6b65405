"""Runs in MediaPipe's environment: `TASK MODEL` prints the task's result on a uniform image, as JSON."""

import json
import sys

import mediapipe as mp
import numpy as np

task_name, path = sys.argv[1:]
image = mp.Image(mp.ImageFormat.SRGB, np.full((100, 100, 3), (60, 200, 120), np.uint8))
with getattr(mp.tasks.vision, task_name).create_from_model_path(path) as task:
    if task_name == "ImageClassifier":
        result = {x.category_name: x.score for x in task.classify(image).classifications[0].categories}
    elif task_name == "ImageSegmenter":
        masks = task.segment(image).confidence_masks
        result = {label: float(mask.numpy_view().mean()) for label, mask in zip(task.labels, masks, strict=True)}
    else:
        best = task.detect(image).detections[0]
        result = {best.categories[0].category_name: best.categories[0].score, **vars(best.bounding_box)}
print(json.dumps(result))
