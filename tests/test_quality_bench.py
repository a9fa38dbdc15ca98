import math
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image

from keras_gapctl import AdversarialModel, Probe
from keras_gapctl.experiments import nets
from keras_gapctl.experiments.code_version import PACKAGE_ROOT, hash_sources
from keras_gapctl.experiments.quality import (
    composite,
    cost,
    custom_step,
    data,
    main,
    runner,
    study,
    tables,
    train_command,
)
from keras_gapctl.experiments.quality.evaluator import encode_png
from keras_gapctl.experiments.quality.methods import BASELINES, DEFAULT, FIXED
from keras_gapctl.experiments.quality.tasks import HELD_OUT_TASKS, TASKS, Hyperparameters, Task
from keras_gapctl.experiments.store import Store

TINY = Task("narrow mlp", "digits", batch_size=16, steps=1000, rotating=True)
SHAPES = {"cifar10": (32, 32, 3), "digits": (8, 8, 1), "table": (12,), "waveforms": (256, 1)}
SHAPES |= {"ring": (2,), "grid": (2,)}


def get_shape(dataset):
    return SHAPES.get(dataset.split("-")[0], (28, 28, 1))


def test_cost_counts_multiply_adds():
    generator, discriminator = nets.dcgan((28, 28, 1))
    convolutions = 49 * 16 * 64 * 32 + 196 * 16 * 32
    assert cost.count_multiply_adds(generator) == 64 * 3136 + convolutions
    assert cost.count_multiply_adds(discriminator) == convolutions + 3136
    players = discriminator, discriminator
    assert cost.compute_relative_cost(*players, "alternating", None) == 1
    assert cost.compute_relative_cost(*players, "extragradient", None) == pytest.approx(20 / 11)
    assert cost.compute_relative_cost(*players, "alternating", Probe(20, 1)) == pytest.approx(
        1 + 21 / 220
    )


def test_ratio_is_a_geometric_mean_of_medians():
    point, low, high = tables.compute_ratio([[1, 2, 90], [8]], [[1], [1, 1]])
    assert (point, low, high) == pytest.approx((4, 8**0.5, 720**0.5))
    assert tables.format_ratio_with_interval([[1]], [[]]) == "–"


def test_summary_names_the_median_and_the_worst_task():
    controlled = {"a": [1.0], "b": [2.0], "c": [32.0]}
    baseline = {name: [1.0] for name in controlled}
    assert list(tables.summarize_ratios(controlled, baseline).values()) == [
        "2.00",
        "32.00 (c)",
        "4.00 (4.00–4.00)",
    ]
    assert set(tables.summarize_ratios(controlled, baseline | {"b": []}).values()) == {"–"}


def test_no_held_out_architecture_is_in_another_task():
    held_out = {task.net for task in HELD_OUT_TASKS.values()}
    assert len(held_out) == 6
    assert not held_out & {task.net for name, task in TASKS.items() if name not in HELD_OUT_TASKS}


@pytest.mark.parametrize("task", {task.net: task for task in TASKS.values()}.values(), ids=repr)
@pytest.mark.slow
def test_each_generator_outputs_the_shape_of_its_data(task):
    generator, discriminator = task.build_players(get_shape(task.data))
    assert generator.output_shape[1:] == get_shape(task.data)
    assert cost.count_multiply_adds(generator) > 0 < cost.count_multiply_adds(discriminator)


@pytest.mark.parametrize("name", HELD_OUT_TASKS)
@pytest.mark.slow
def test_a_step_of_a_held_out_task_updates_both_players(name):
    task, shape = HELD_OUT_TASKS[name], get_shape(HELD_OUT_TASKS[name].data)
    players = task.build_players(shape)
    before = [net.trainable_weights[0].numpy() for net in players]
    model = AdversarialModel(*players, task.build_game(), probe=None)
    model.compile(run_eagerly=True)
    samples = np.random.default_rng(0).uniform(-1, 1, (2, *shape)).astype(np.float32)
    losses = model.train_on_batch(samples, np.int32([0, 1]) if task.conditional else None)
    assert np.isfinite(losses).all()
    for net, weight in zip(players, before, strict=True):
        assert np.abs(net.trainable_weights[0].numpy() - weight).max() > 0


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", composite.TASKS)
@pytest.mark.slow
def test_a_composite_model_updates_its_discriminator_from_its_start_step(name):
    task = composite.TASKS[name]
    targets = np.random.default_rng(0).uniform(-1, 1, (2, *get_shape(task.data))).astype("float32")
    model, batch = task.build_model(targets.shape[1:]), (task.get_inputs(targets), targets)
    nets = model.generator, keras.tree.flatten(model.discriminator)[-1]

    def get_updated_players():
        before = [net.trainable_weights[-2].numpy() for net in nets]
        assert np.isfinite(list(model.train_step(batch).values())).all()
        after = [net.trainable_weights[-2].numpy() for net in nets]
        return [not np.array_equal(*pair) for pair in zip(before, after, strict=True)]

    if hasattr(model, "start_step"):
        model.step_counter.assign(model.start_step - 1)
        assert get_updated_players() == [True, False]
    assert get_updated_players() == [True, True]


@pytest.mark.tensorflow
@pytest.mark.slow
def test_the_composite_part_scores_runs_with_and_without_the_callback(tmp_path, monkeypatch):
    short_task = composite.TASKS["autoencoder"]._replace(steps=40, pretraining_steps=100)
    monkeypatch.setitem(composite.TASKS, "autoencoder", short_task)
    main(["--parts=composite", "--tasks=autoencoder", "--seeds=1", f"--out={tmp_path}"])
    store = Store(tmp_path / "runs")
    baseline, controlled = (
        store.get(composite.CompositeRun("autoencoder", is_controlled, 1).get_settings(), "*")
        for is_controlled in (False, True)
    )
    assert 0 < baseline["error"] < 0.4  # an untrained generator scores about 0.7
    assert not baseline["verdict"] and "40 steps" in controlled["verdict"]
    report = (tmp_path / "composite.md").read_text(encoding="utf-8")
    assert (
        f"| {controlled['error']:.3g} | {controlled['error'] / baseline['error']:.2f} |" in report
    )
    assert (tmp_path / "composite-autoencoder.png").exists()


def test_a_law_change_invalidates_controlled_runs_but_not_fixed_rate_runs(tmp_path):
    runs = [runner.Run(TINY, method, TINY.defaults, 1) for method in (DEFAULT, FIXED)]

    def write_and_hash(path, text):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
        return [hash_sources.__wrapped__(*run.baseline_sources, root=tmp_path) for run in runs]

    first = write_and_hash("laws/default.py", '"""Old."""\nx = 1')
    assert write_and_hash("laws/default.py", '"""New."""\nx = 1  # comment') == first
    second = write_and_hash("laws/default.py", "x = 2")
    assert second[0] != first[0] and second[1] == first[1]
    assert not set(write_and_hash("laws/averaging.py", "x = 3")) & set(second)


def test_every_baseline_source_pattern_matches_a_file():
    runs = (
        runner.Run(TINY, FIXED, TINY.defaults, 1),
        composite.CompositeRun("vqgan", False, 1),
        custom_step.ProgramRun("dcgan", True, False, 10, 1),
    )
    patterns = {pattern.removeprefix("!") for run in runs for pattern in run.baseline_sources}
    assert [pattern for pattern in patterns if not any(PACKAGE_ROOT.glob(f"{pattern}*"))] == []


def test_only_baselines_of_another_version_are_reused_and_only_on_request(tmp_path):
    store = Store(tmp_path)
    controlled, fixed = (runner.Run(TINY, method, TINY.defaults, 1) for method in (DEFAULT, FIXED))
    for run in (controlled, fixed):
        store.put(run.get_settings(), {"distance": 1}, "older")
    assert study.Study(store, data.Sources()).get_results([fixed]) == []
    reusing = study.Study(store, data.Sources(), reuse_baselines=True)
    assert reusing.get_results([controlled]) == [] and not reusing.has_stale_results
    assert reusing.get_results([fixed]) == [{"distance": 1}] and reusing.has_stale_results


@pytest.mark.slow
def test_default_law_wins_from_a_bad_start_at_equal_cost_and_runs_repeat():
    run, sources = (
        runner.Run(TINY, DEFAULT, Hyperparameters(2e-5, 2e-5, 0.0), seed=1),
        data.Sources(),
    )
    controlled = run.train(sources)
    fixed = replace(run, method=FIXED).train(sources)
    assert controlled["distance"] < 0.5 * fixed["distance"]
    assert fixed["series"]["step"] == [700, 800, 900, 1000]
    assert (
        980
        < controlled["series"]["step"][-1] * controlled["cost"]
        <= 1000
        < 1000 * controlled["cost"]
    )
    assert run.train(sources)["series"] == controlled["series"]
    rates = replace(run, method=BASELINES["Gap-aware scheduler"]).train(sources)["readings"]
    assert rates["generator_rate"][-1] == pytest.approx(2e-5)
    assert rates["discriminator_rate"][-1] != pytest.approx(2e-5)


def test_command_searches_then_reruns_and_resumes(tmp_path, monkeypatch):
    trained = []

    def train(run, sources):
        """The best fixed setting is far from the start and scores 4. The controller scores 2."""
        trained.append(run)
        *rates, beta_1 = run.hyperparameters
        error = math.dist(np.log(rates), np.log([2e-3, 2e-2])) + 0.5 - beta_1
        names = (
            "frechet_distance",
            "collapse_episodes",
            "held_out_gap",
            "loss_oscillation",
            "recall",
        )
        return {
            "distance": 2 if run.method.is_default else 4 + error,
            "series": {"distance": [2, 3, 1], "modes": [8], "variance": [1]},
            "readings": {"discriminator_rate": [1e-3]},
            "audit": [dict.fromkeys(names, 0) | {"step": 1000}],
            "image": encode_png(Image.new("RGB", (1, 1))),
        } | {"failed": False, "rollbacks": 0, "period": 500, "cost": 1}

    monkeypatch.setattr(runner, "train_run", train)
    monkeypatch.setattr(train_command.CommandRun, "train", lambda *_: {"distance": 1})
    monkeypatch.setattr(custom_step.ProgramRun, "train", lambda *_: {"distance": 1})
    scores = {"distance": 1, "error": 1, "verdict": ""}
    monkeypatch.setattr(composite.CompositeRun, "train", lambda *_: scores)
    arguments = ["--out", str(tmp_path), "--tasks", "ring-2", "table", "vqgan", "elu", "dcgan-24k"]
    main([*arguments, "--minutes", "0", "--parts", "fixed"])
    assert not trained
    main(arguments)
    others, mixtures = (tmp_path / "fixed.md").read_text(encoding="utf-8").split("2-D mixtures")
    assert "| ring-2 | 0.002, 0.02, 0.5 |" in mixtures and "ring-2" not in others
    assert "| 0.50 (table) |" in others and "| 0.50 (0.50–0.50) |" in others
    assert HELD_OUT_TASKS["elu"] not in {run.task for run in trained}
    main([*arguments, "--parts", "held-out", "long-runs", "controller"])
    assert "| 0.50 (elu) |" in (tmp_path / "held-out.md").read_text(encoding="utf-8")
    assert "| dcgan-24k | 1 (1–1) |" in (tmp_path / "long-runs.md").read_text(encoding="utf-8")
    assert "| 1.5 (1.5–1.5) |" in (tmp_path / "fine-tuning.md").read_text(encoding="utf-8")
    assert (tmp_path / "cifar10.png").stat().st_size > 1000
    assert len(set(trained)) == len(trained)
    trained.clear()
    main([*arguments, "--parts", "rivals", "modes"])
    assert not trained


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--steps=700"], "multiple of 500"), (["--parts=fixed", "--tasks=elu"], "takes these")],
)
def test_command_rejects_invalid_options(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
