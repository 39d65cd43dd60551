from distkeras.driver.reporting.progress import Progress


def test_the_first_epochs_bar_does_not_count_the_time_of_loading(monkeypatch, capsys):
    """An asynchronous run begins its first epoch before any worker has its rows."""
    now = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    progress = Progress(verbose=1, epochs=1)
    progress.begin_epoch(0, rows=600)
    now[0] += 58
    progress.loaded()
    now[0] += 2
    progress.end_epoch(0, 600, "2.0 s", {})
    assert "00:02<00:00, 300 rows/s" in capsys.readouterr().out.split("\r")[-1]
