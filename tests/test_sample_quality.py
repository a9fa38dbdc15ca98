import keras
import numpy as np
import pytest

import keras_gapctl as gapctl
from keras_gapctl import reports, streams
from keras_gapctl.callbacks.quality import train_classifier
from keras_gapctl.experiments import nets
from keras_gapctl.metrics import pretrained


@pytest.fixture(scope="module")
def classifier():
    return train_classifier(streams.ring())


def build(classes=0, **options):
    keras.utils.set_random_seed(0)
    players = nets.mlp((2,), 1 / 32, classes, activation=None)
    model = gapctl.AdversarialModel(*players, **{"probe": gapctl.Probe(10, 1)} | options)
    model.compile()
    return model


def fit(model, *callbacks, labels=False):
    stream = streams.ring(labels=labels)
    return model.fit(stream, epochs=2, steps_per_epoch=30, callbacks=list(callbacks), verbose=0)


def test_scores_reach_logs_and_reports_and_leave_the_run_alone(classifier):
    model, plain, received = build(), build(), []
    subscribe = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: reports.get_listeners(model).append(received.append)
    )
    quality = gapctl.SampleQuality(
        streams.ring(seed=1), 20, samples=200, classifier=classifier, probe=gapctl.Probe(steps=2)
    )
    logs = fit(model, gapctl.SaddleGapController(), quality, subscribe).history
    fit(plain, gapctl.SaddleGapController())

    assert [score["step"] for score in quality.history] == [20, 30, 40, 60]
    assert [r.step for r in received if "quality/recall" in r.scalars] == [20, 30, 40, 60]
    real = streams.ring(seed=1).sample(59, 200)[0]
    expected = gapctl.metrics.score_samples(real, model.generate(200), classifier)
    assert logs["frechet_distance"][-1] == pytest.approx(expected["frechet_distance"])
    assert min(logs["held_out_gap"] + logs["loss_oscillation"]) > 0
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.portable
def test_conditional_generator_is_asked_for_the_real_labels():
    model, data = build(classes=8, probe=None), streams.ring().sample(0, 300)
    quality = gapctl.SampleQuality(data, samples=200)
    logs = fit(model, quality, labels=True).history
    labels = quality.stream.sample(59, 200)[1]
    judged = quality.classifier.probabilities(model.generate(200, labels)).argmax(1)
    assert logs["accuracy"][-1] == np.mean(judged == labels)
    with pytest.raises(ValueError, match="conditional"):
        fit(model, gapctl.SampleQuality(data[0]), labels=True)
    with pytest.raises(ValueError, match="probe=None"):
        fit(model, gapctl.SampleQuality(data, every=5), labels=True)


def test_a_pretrained_extractor_tells_digits_from_noise_in_any_range_of_pixels():
    digits = streams.load("digits").take(np.arange(200))[0]
    noise = np.random.default_rng(0).uniform(-1, 1, digits[:100].shape)
    signed = gapctl.SampleQuality(digits, extractor="resnet18").extractor
    real, other, fake = signed(digits[:100]), signed(digits[100:]), signed(noise)
    assert real.shape == (100, 512)
    for distance in (gapctl.metrics.frechet_distance, gapctl.metrics.kernel_distance):
        assert distance(real, fake) > 3 * distance(real, other)
    unit = gapctl.SampleQuality((digits + 1) / 2, extractor="resnet18").extractor
    np.testing.assert_allclose(unit((digits[:100] + 1) / 2), real, atol=1e-3)
    with pytest.raises(ValueError, match=r"grey or RGB images.*shape \(2,\)"):
        gapctl.SampleQuality(streams.ring(), extractor="resnet18")
    with pytest.raises(ValueError, match=r"Unknown extractor 'inception'.*resnet18"):
        gapctl.SampleQuality(digits, extractor="inception")


def test_a_pretrained_extractor_reads_every_pixel_in_either_layout(monkeypatch):
    images = np.zeros((2, 256, 256, 3), np.float32)
    images[1, ::4, ::4] = 1  # plain bilinear resizing to 64x64 reads none of these
    features = gapctl.metrics.Pretrained()(images)
    assert np.abs(features[0] - features[1]).max() > 0.01
    monkeypatch.setattr(pretrained, "_download_model", pretrained._download_model.__wrapped__)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # it is cached by now
    keras.config.set_image_data_format("channels_first")
    try:
        transposed = gapctl.metrics.Pretrained()(np.moveaxis(images, -1, 1))
    finally:
        keras.config.set_image_data_format("channels_last")
    np.testing.assert_allclose(transposed, features, atol=1e-4)


def test_an_offline_extractor_names_the_model_and_the_alternative(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_download_model", pretrained._download_model.__wrapped__)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ConnectionError, match=r"timm/resnet18.*leave out `extractor`"):
        gapctl.metrics.Pretrained()
