import numpy as np
import pytest

from feature_builder.batch import EncodedBatch
from input_fn import records
from input_fn.dataset import input_fn

ROWS = 6000


def write(folder, shards, parts=7):
    """Each row holds its own number, and the second half are the clicks."""
    writer = records.RecordWriter(folder / "train", 2, None, shards, seed=0)
    for row in np.array_split(np.arange(ROWS), parts):
        pair = np.stack([row, row + 1], axis=1)
        writer.add(EncodedBatch(ids=pair, values=pair / 2, labels=row >= ROWS / 2, weights=row))
    return writer.close()


def row_numbers(written, **options):
    batches = list(input_fn(written, batch_size=256, **options).as_numpy_iterator())
    for features, labels in batches:
        row = features["ids"][:, 0]
        assert (features["values"][:, 1] == (row + 1) / 2).all()
        assert (features["weights"] == row).all()
        assert (labels == (row >= ROWS / 2)).all()
    return [features["ids"][:, 0] for features, _ in batches]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(records, "SHARD_BYTES", 24 * 500)


@pytest.mark.parametrize("shards", [1, 12])
def test_a_log_sorted_by_label_comes_out_mixed_with_every_row_once(tmp_path, shards):
    written = write(tmp_path, shards)
    batches = row_numbers(written)
    assert len(written.files) == len(list(tmp_path.iterdir())) == shards
    assert sorted(np.concatenate(batches)) == list(range(ROWS))
    assert all(0.35 < np.mean(batch >= ROWS / 2) < 0.65 for batch in batches)


def test_without_shards_the_order_is_kept(tmp_path):
    assert np.concatenate(row_numbers(write(tmp_path, None), shuffle=False)).tolist() == list(
        range(ROWS)
    )


def test_an_epoch_depends_only_on_its_number_and_the_seed(tmp_path):
    written = write(tmp_path, 3)
    first, second = np.concatenate(row_numbers(written, epochs=2)).reshape(2, ROWS)
    assert np.mean(first == second) < 0.01
    assert (np.concatenate(row_numbers(write(tmp_path, 3, parts=2), first_epoch=1)) == second).all()
    assert np.mean(np.concatenate(row_numbers(written, seed=1)) == first) < 0.01


def test_shards_in_memory_give_the_same_batches_without_their_files(tmp_path):
    written = write(tmp_path, 5)
    streamed, shards = row_numbers(written, epochs=2), written.in_memory()
    for file in written.files:
        file.unlink()
    np.testing.assert_equal(row_numbers(written, epochs=2, shards=shards), streamed)
