import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.data import Characters, Images, LabelledText, Text
from ginrail.data.formats import tfds
from ginrail.data.formats.tfds import downloads
from ginrail.data.lazy_tensorflow import tensorflow_datasets
from ginrail.data.loading.batches import Position, evaluation_batches, training_batches
from ginrail.data.loading.sources import HostShard
from ginrail.training.startup.changes import require_same_windows

LINES = [f"Line {n} of the text." for n in range(50)]


pytestmark = pytest.mark.xdist_group("tfds")


@pytest.fixture(autouse=True, scope="module")
def notes(tmp_path_factory):
    tfds = tensorflow_datasets()

    class Notes(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            image, label = (
                tfds.features.Image(shape=(3, 2, 1)),
                tfds.features.ClassLabel(num_classes=50),
            )
            features = {"text": tfds.features.Text(), "image": image, "label": label}
            features = tfds.features.FeaturesDict(features)
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=False)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for n, line in enumerate(LINES):
                yield n, {"text": line, "image": np.full((3, 2, 1), n, np.uint8), "label": n}

    with pytest.MonkeyPatch.context() as patch:
        # TFDS read TFDS_DATA_DIR when it was imported.
        patch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        yield Notes


def test_streamed_text_keeps_one_length():
    with pytest.raises(UsageError, match="can't be cut anew"):
        Text("tfds:notes", {1: 8, 5: 16}).load()
    with pytest.raises(UsageError, match="can't be cut anew"):
        require_same_windows(["Text.seq_len"], Text("tfds:notes", 16).load())


def test_text_comes_whole_with_the_last_tenth_held_out():
    splits = Text("tfds:notes", 16).load()

    def lines(source):
        batches = evaluation_batches(source, "input", HostShard(4), None)
        return bytes(int(t) for b in batches for t in b.target[b.mask > 0]).decode().splitlines()

    assert len(lines(splits.eval)) == 5
    assert sorted(lines(splits.train) + lines(splits.eval)) == sorted(LINES)
    batches = training_batches(splits, HostShard(4), 0, Position())
    (_, position), (second, _) = next(batches), next(batches)
    resumed, _ = next(training_batches(splits, HostShard(4), 0, position))
    assert np.array_equal(resumed.target, second.target)
    assert np.array_equal(second.inputs[0][:, 1:3], second.target[:, :2])


def test_images_are_scaled_and_keep_their_labels():
    batch, _ = next(training_batches(Images("tfds:notes").load(), HostShard(8), 0, Position()))
    assert batch.inputs[0].shape == (8, 3, 2, 1)
    np.testing.assert_allclose(batch.inputs[0][:, 0, 0, 0], batch.target / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Images("tfds:fashion_mnst"), "Did you mean 'fashion_mnist'"),
        (Images("tfds:notes", eval_split="test"), "has the splits train"),
        (Text("tfds:notes", text_column="body"), "Set Text.text_column to one of"),
        (LabelledText("tfds:notes", text_column="image"), "'image' is a list or an object"),
    ],
)
def test_mistakes_are_explained_briefly(data, message):
    with pytest.raises(UsageError, match=message) as error:
        data.load()
    assert len(str(error.value)) < 400


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_a_prepared_folder_gives_slices_of_any_kind_of_data(notes, tmp_path, form):
    notes(data_dir=tmp_path / "made", file_format=form).download_and_prepare()
    tmp_path = (tmp_path / "made").rename(tmp_path / "thesis [old] a*b")

    def targets(source, name="input"):
        batches = evaluation_batches(source, name, HostShard(4), None)
        return [int(t) for batch in batches for t in batch.target[batch.mask > 0]]

    folder = str(tmp_path / "notes")
    whole = Images(folder).load()
    order = targets(whole.train) + targets(whole.eval)
    assert sorted(order) == list(range(50))
    sliced = Images(f"tfds:{folder}:train[:40%]", size=(4, 4)).load()
    assert targets(sliced.train) == order[:18] and targets(sliced.eval) == order[18:20]
    assert next(training_batches(sliced, HostShard(2), 0, Position()))[0].inputs[0].shape == (
        2,
        4,
        4,
        1,
    )
    text = Text(folder, 16, eval_split="train[-2:]", pack=True).load()
    expected = "".join(f"{LINES[n][1:]}\n" for n in order[-2:])
    assert bytes(targets(text.eval, text.input_name)).decode() == expected
    labelled = LabelledText(folder, "train[90%:]", tokenizer=Characters()).load()
    assert targets(labelled.eval) == order[45:]


@pytest.mark.parametrize("form", ["tfrecord", "array_record"])
def test_copies_of_held_out_records_are_not_trained_on(notes, tmp_path, form):
    def examples(numbers):
        for key, n in enumerate(numbers):
            yield key, {"text": LINES[n], "image": np.full((3, 2, 1), n, np.uint8), "label": n}

    def split_generators(self, manager):
        return {"train": examples([*range(45)] * 2), "test": examples(range(40, 50))}

    def labels_in(source):
        batches = evaluation_batches(source, "input", HostShard(16), None)
        return {int(t) for batch in batches for t in batch.target[batch.mask > 0]}

    def lines_in(source):
        batches = evaluation_batches(source, "input", HostShard(16), None)
        text = bytes(int(t) for batch in batches for t in batch.target[batch.mask > 0])
        return {int(number) for number in re.findall(rb"\d+", text)}

    kind = variant(
        notes, f"Twice{form.title().replace('_', '')}", _split_generators=split_generators
    )
    kind(data_dir=tmp_path, file_format=form).download_and_prepare()
    path = str(tmp_path)
    for data in (Images(path), Text(path, 16), Text(path, 16, pack=True)):
        splits, read = data.load(), lines_in if isinstance(data, Text) else labels_in
        train, validation, test = map(read, (splits.train, splits.eval, splits.test))
        assert test == set(range(40, 50)) and validation and len(train) > 25
        assert train.isdisjoint(validation | test) and validation.isdisjoint(test)
        assert len(train | validation) == 40


@pytest.mark.parametrize("listens", [False, True])
def test_a_download_that_gets_no_answer_is_given_up(notes, monkeypatch, listens):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 0.5)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listens:
            server.listen()

        url, name = f"http://127.0.0.1:{server.getsockname()[1]}/notes.txt", f"far{'x' * listens}"
        # Every data set in TFDS's catalogue lists its URLs so.
        members = {"url_infos": {url: None}, "__module__": __name__}
        members["_split_generators"] = lambda self, manager: manager.download(url)
        type(notes)(name.title(), (notes,), members)
        with pytest.raises(UsageError, match=r"127\.0\.0\.1 gave no answer"):
            Text(f"tfds:{name}").load()


def test_a_data_set_that_is_stored_in_order_is_spread_or_refused(notes):
    def info(self):
        features = notes._info(self).features
        return tensorflow_datasets().core.DatasetInfo(
            builder=self, features=features, disable_shuffling=True
        )

    variant(notes, "Ordered", _info=info)
    with pytest.raises(UsageError, match="isn't shuffled"):
        Images("tfds:ordered").load()
    splits = Images("tfds:ordered:train[:10]", "train[10:]").load()
    (batch,) = evaluation_batches(splits.eval.spread(4), "input", HostShard(4), None)
    assert (batch.target // 10).tolist() == [1, 2, 3, 4]
    first, _ = next(training_batches(splits, HostShard(10), 0, Position()))
    assert sorted(first.target) == list(range(10)) != first.target.tolist()


def variant(notes, name, **members):
    return type(notes)(name, (notes,), {"__module__": __name__, **members})


def test_of_two_hosts_one_prepares_and_the_other_waits_for_it(notes, monkeypatch):
    builds, both_ask = [], threading.Barrier(2, timeout=60)

    class Lock(filelock.FileLock):
        def __enter__(self):
            both_ask.wait()
            return super().__enter__()

    def split_generators(self, manager):
        builds.append(self)
        return {"train": self._generate_examples()}

    monkeypatch.setattr(filelock, "FileLock", Lock)
    variant(notes, "Shared", _split_generators=split_generators)
    with ThreadPoolExecutor() as hosts:
        found = list(hosts.map(lambda _: tfds.find("tfds:shared", None), range(2)))
    assert len(builds) == 1 and found[0].splits == found[1].splits


def test_the_slower_host_uses_the_other_s_copy_where_locks_do_not_reach(notes):
    def split_generators(self, manager):
        if not others:
            others.append(type(self)())
            others[0].download_and_prepare()
        return {"train": self._generate_examples()}

    others = []
    variant(notes, "Raced", _split_generators=split_generators)
    assert tfds.find("tfds:raced", None).folder == others[0].data_dir


@pytest.mark.parametrize(
    ("name", "build", "cause"),
    [
        ("Beamed", lambda tfds: tfds.core.lazy_imports.apache_beam, "pip install apache-beam"),
        ("Lacking", lambda tfds: __import__("no_such_codec"), "needs the module no_such_codec"),
        ("Broken", lambda tfds: {}["field"], "'field'"),
    ],
)
def test_a_failure_to_prepare_has_its_real_cause(notes, name, build, cause):
    variant(notes, name, _split_generators=lambda self, manager: build(tensorflow_datasets()))
    with pytest.raises(UsageError, match=cause) as error:
        Text(f"tfds:{name.lower()}").load()
    assert "network" not in str(error.value)


@pytest.mark.parametrize("name", ["c4", "wikipedia"])
def test_beam_is_asked_for_before_any_download(monkeypatch, name):
    monkeypatch.setattr(downloads, "_require_a_server", lambda _: pytest.fail("It would download."))
    with pytest.raises(UsageError, match="Apache Beam"):
        Text(f"tfds:{name}").load()


def test_several_hosts_do_not_prepare_in_a_bucket(notes, monkeypatch):
    monkeypatch.setattr(downloads, "is_remote", lambda _: True)
    monkeypatch.setattr("jax.distributed.is_initialized", lambda: True)
    variant(notes, "InBucket")
    with pytest.raises(UsageError, match="on one machine"):
        Text("tfds:in_bucket").load()
