import logging
import re

import pytest

from keras_gapctl.experiments.faults import injection, main


@pytest.mark.slow
def test_injected_faults_are_rolled_back_and_counted(tmp_path, monkeypatch, capsys, caplog):
    caplog.set_level(logging.WARNING, "keras_gapctl")  # restores the level that the suite changes
    monkeypatch.setattr(injection, "FAULTS", ("NaN batch", "nudge"))
    main(["inject", "--seeds=1", "--steps=300", f"--out={tmp_path}"])
    output = capsys.readouterr().out
    assert "Rollbacks in 1 clean runs: 0" in output
    assert "| NaN batch | 1 of 1 | 1 of 1 |" in output
    assert "| nudge | 1 of 1 | 0 of 1 |" in output


def test_the_memory_part_reports_each_tenth_of_the_run(capsys):
    main(["memory", "--steps=200"])
    steps = re.findall(r"Step (\d+): peak memory [1-9]", capsys.readouterr().out)
    assert list(map(int, steps)) == list(range(20, 201, 20))
