import pytest

from ctr_estimator.config import make_config
from ctr_estimator.data.prepare_run import prepare_run
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system.console import Console
from ctr_estimator.train import one_model
from ctr_estimator.train.trials import Trials


@pytest.fixture
def trial(tmp_path):
    """Train as `train` would, but save and export nothing. Return the model and its progress."""
    folders = []

    def run(data, **options):
        folders.append(tmp_path / f"trial{len(folders)}")
        quick = {"model_dir": folders[-1], "trials": False, "epochs": 3, "threads": 1}
        config, console = make_config(quick | options | {"data": data}), Console()
        with RunDir.writing(config.directory, create=config) as run:
            like = folders[0] if len(folders) > 1 else None
            prepared = prepare_run(run, config, console, like=like)
            fused = one_model.use_kernel(config, console)
            model = one_model.choose_settings(run, prepared, console, fused=fused)
        trials = Trials(prepared, config.metric, config.epochs)
        return model, trials.learning_curve(model, prune=lambda curve: False)

    return run


@pytest.fixture
def valid_ne(trial):
    """Return the best validation NE of a `trial`."""
    return lambda data, **options: trial(data, **options)[1].best_valid("ne")["ne"]
