"""Decomposition of normalizations."""

from worker.targets.helpers import IMAGE_FEED, IMAGE_SAMPLES, make_image_model


def test_batch_statistics_enables_training_mode_on_webgpu(webgpu_runtime, optimize):
    original = make_image_model(
        "y, mean, variance = BatchNormalization<training_mode=1>(x, scale, bias, means, ones)",
        scale=(4,),
        bias=(4,),
        means=(4,),
        ones=[1.0] * 4,
    )
    assert webgpu_runtime.execute_model(original, IMAGE_FEED).failure
    report = optimize(original, IMAGE_SAMPLES, target="webgpu").report
    assert report.target_check.accuracy.sqnr_db > 100
