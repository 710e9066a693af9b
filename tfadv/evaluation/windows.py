"""Users' data as a stream of examples, and the windows that it is evaluated in."""

import dataclasses
import functools
import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments
from tfadv.data import Dataset
from tfadv.data.arrays import ArrayData
from tfadv.tasks import Task
from tfadv.threats import ranges, regions
from tfadv.victims.victim import Victim

# A window is the unit of checking, resuming and distributing. It ends at this many values, within these counts.
_WINDOW_VALUES, _FEWEST, _MOST = 2**21, 8, 512
# A table's rows are cheap, so its windows are larger. An endpoint's are small, so that a lost connection costs little.
TABLE_ROWS, REMOTE_EXAMPLES = 16384, 32
# A stream is taken to repeat for ever once this many examples in a row have all come before.
_REPEATS = 2048
_ENDLESS = "The data has no end. Give one pass over it, such as a tf.data.Dataset without repeat(), or give limit=."


class Example(NamedTuple):
    """`number` is its place in the user's data, and `others` are the model's other inputs.

    `region` is true where `x` may change, or is `None` if all of it may.
    """

    number: int
    name: str
    x: np.ndarray
    label: Any
    others: dict[str, np.ndarray]
    region: np.ndarray | None = None

    def digest(self) -> bytes:
        total = hashlib.sha256()
        for array in map(np.asarray, (self.x, self.label, *self.others.values())):
            total.update(f"{array.dtype.char}{array.shape}".encode() + array.tobytes())
        total.update(b"" if self.region is None else self.region.tobytes())
        return total.digest()


class Stack(NamedTuple):
    """A batch of examples of one shape. `rows` are their places in the window."""

    rows: np.ndarray
    x: np.ndarray
    labels: tf.Tensor
    others: dict[str, tf.Tensor]
    region: np.ndarray | None


class Window:
    """Consecutive examples of the stream, of which `start` came before."""

    def __init__(self, start: int, examples: Sequence[Example], task: Task) -> None:
        self.start, self.examples, self._task = start, examples, task
        self.inputs = [example.x for example in examples]
        self.rows = np.arange(len(examples))
        self._shapes = [self._shape(example) for example in examples]

    def __len__(self) -> int:
        return len(self.examples)

    @functools.cached_property
    def digest(self) -> bytes:
        """The examples' digests in a row, so that the digest of all data does not depend on where windows end."""
        return b"".join(example.digest() for example in self.examples)

    def stacks(
        self, rows: Iterable[int], size: int | None = None, inputs: Any = None, labels: Any = None
    ) -> Iterator[Stack]:
        """Groups those rows by shape, at most `size` together. `inputs` and `labels`, by row, replace their own."""
        groups: dict[Any, list[int]] = {}
        for row in rows:
            groups.setdefault(self._shapes[row], []).append(row)
        for group in groups.values():
            for chosen in np.split(np.array(group), _batch_ends(len(group), size) if size else 1):
                examples: list[Any] = [self.examples[row] for row in chosen]
                yield Stack(
                    chosen,
                    np.stack([(self.inputs if inputs is None else inputs)[row] for row in chosen]),
                    self._task.stack_labels([labels[row] if labels else self.examples[row].label for row in chosen]),
                    {name: _stacked([one.others[name] for one in examples]) for name in examples[0].others},
                    None if examples[0].region is None else np.stack([one.region for one in examples]),
                )

    def _shape(self, example: Example) -> Any:
        others = tuple(np.shape(part) for part in example.others.values())
        return example.x.shape, example.x.dtype, self._task.label_shape(example.label), others


def _batch_ends(examples: int, most: int) -> np.ndarray:
    """Where to split so many examples: after each `most`, and then by powers of two, so that there are few sizes."""
    rest = [2**power for power in reversed(range(most.bit_length())) if examples % most & 2**power]
    return np.cumsum([most] * (examples // most) + rest)[:-1]


def _stacked(parts: list[Any]) -> tf.Tensor:
    return tf.convert_to_tensor(parts if isinstance(parts[0], bytes) else np.stack(parts))


def cut(examples: Iterable[Example], task: Task, fewest: int, most: int | None = None) -> Iterator[Window]:
    """Cuts the stream into windows. All but the last hold at least `fewest` examples. `most` is their limit."""
    start, held, values = 0, [], 0
    for example in examples:
        held.append(example)
        values += example.x.size
        if len(held) >= max(fewest, _FEWEST if values >= _WINDOW_VALUES else most or _MOST):
            yield Window(start, held, task)
            start, held, values = start + len(held), [], 0
    if held:
        yield Window(start, held, task)


@dataclasses.dataclass
class Stream:
    """The examples of any kind of `data`, or a sample of `limit` of them. The arguments are those of `evaluate`.

    Attributes:
        is_fair: false once `limit` has cut off a stream whose length is not known, and which may be sorted.
    """

    data: Any
    victim: Victim
    task: Task
    value_range: Any
    lengths: Any
    region: Any
    limit: int | None
    seed: int
    is_fair: bool = True

    def __post_init__(self) -> None:
        if self.lengths is not None and not self._is_pair:
            raise ValueError("lengths= goes with a pair of arrays (x, y).")
        if self.region is not None:
            self.region = np.asarray(self.region) != 0
            if not self.region.any():
                raise ValueError("region is 0 everywhere, so nothing may change. Make it nonzero where the input may.")

    @property
    def count(self) -> int | None:
        """The number of examples that will come, if it is known beforehand."""
        if not (self._is_pair or isinstance(self.data, Dataset)):
            return self.limit
        total = len(self._inputs(_pair(self.data)[0])[0] if self._is_pair else self.data)
        return min(total, self.limit or total)

    def __iter__(self) -> Iterator[Example]:
        if isinstance(self.data, Dataset):
            return self._from_files(self.data)
        if self._is_pair:
            return self._from_batch(self.data, itertools.count(), whole=True)
        batches, length = self._batches()
        numbers = itertools.count()
        examples = itertools.chain.from_iterable(self._from_batch(batch, numbers) for batch in batches)
        if self.limit is not None:
            return self._sampled(examples) if length == "known" else self._first(examples)
        if length == "endless":
            raise ValueError(_ENDLESS)
        return examples if length == "known" else _until_repeated(examples)

    @property
    def _is_pair(self) -> bool:
        def is_batch(part: Any) -> bool:
            is_list = isinstance(self.data, list) and isinstance(part, list) and len(part) == 2
            return isinstance(part, tuple) or (
                is_list and (len(self.data) != 2 or np.ndim(part[0]) != np.ndim(part[1]))
            )

        return isinstance(self.data, tuple | list) and not (self.data and all(map(is_batch, self.data)))

    def _chosen(self, total: int) -> Iterable[int]:
        """A seeded sample of `limit` positions, in their own order."""
        if self.limit is None or self.limit >= total:
            return range(total)
        return np.sort(np.random.default_rng(self.seed).choice(total, self.limit, replace=False)).tolist()

    def _sampled(self, examples: Iterator[Example]) -> Iterator[Example]:
        """The same for a stream that ends. It is read to its end, and only the sample is held."""
        generator = np.random.default_rng(self.seed)
        copies = (example._replace(x=example.x.copy()) for example in examples)  # A view would hold its whole batch.
        sample = heapq.nsmallest(self.limit or 0, copies, key=lambda _: generator.random())
        return iter(sorted(sample, key=lambda example: example.number))

    def _first(self, examples: Iterator[Example]) -> Iterator[Example]:
        yield from itertools.islice(examples, self.limit)
        self.is_fair = next(examples, None) is None

    def _batches(self) -> tuple[Iterable[Any], str]:
        """The batches, and whether their number is "known", "unknown" or "endless"."""
        data = self.data
        if isinstance(data, tf.data.Dataset):
            lengths = {tf.data.INFINITE_CARDINALITY: "endless", tf.data.UNKNOWN_CARDINALITY: "unknown"}
            batches = data if self._is_batched(data) else data.batch(1)
            return batches.map(_dense).as_numpy_iterator(), lengths.get(int(data.cardinality()), "known")
        if isinstance(data, keras.utils.PyDataset):
            if data.num_batches is None:
                return map(data.__getitem__, itertools.count()), "endless"
            return map(data.__getitem__, range(data.num_batches)), "known"
        if tf.is_tensor(data) or isinstance(data, np.ndarray | Mapping) or not isinstance(data, Iterable):
            raise ValueError("data must be (x, y), a tf.data.Dataset or other iterable of such batches, or a path.")
        return (itertools.islice(data, len(data)), "known") if isinstance(data, Sized) else (data, "unknown")

    def _is_batched(self, data: tf.data.Dataset) -> bool:
        inputs, labels = _pair(data.element_spec)
        shape, label = self._inputs(inputs)[0].shape, tf.nest.flatten(labels)[0].shape
        if label.rank == 0:
            return False
        if shape.rank is None or label.rank is None:
            return True
        if self.victim.input_shape is not None:
            return shape.rank > len(self.victim.input_shape)
        if label.rank == 1 and label[0] and all(np.sum(tf.nest.flatten(y)[0]) == 1 for _, y in data.take(16)):
            return False  # These are one-hot labels, and not batches of class indices.
        if self.task.spatial_labels and shape.rank >= 3:
            return shape.rank > 3
        return shape.rank > 1 and shape[:1].is_compatible_with(label[:1]) and (shape[0] is None) == (label[0] is None)

    def _from_files(self, data: Dataset) -> Iterator[Example]:
        # Files come in a shuffled order already, so their first few are a fair sample.
        for number in self._chosen(len(data)) if isinstance(data, ArrayData) else range(self.count or 0):
            name, x, label = data.load(data.entries[number])
            x = _scaled(x, self.value_range)
            yield Example(number, name, x, self.task.check_label(label), {}, self._region(x, 0, 1, None))

    def _from_batch(self, batch: Any, numbers: Iterator[int], *, whole: bool = False) -> Iterator[Example]:
        """If the batch is the `whole` data, `limit` applies to it, and `region` may have one row for each example."""
        inputs, labels = _pair(batch)
        x, others = self._inputs(inputs)
        if isinstance(labels, Mapping):
            if self.victim.output not in labels and len(labels) != 1:
                raise ValueError(f"Choose which of the labels {list(labels)} to use with output=.")
            labels = labels[self.victim.output] if self.victim.output in labels else next(iter(labels.values()))
        x, labels, others = _indexable(x), _indexable(labels), {name: _indexable(part) for name, part in others.items()}
        for name, part in {"labels": labels, **others, "lengths": x if self.lengths is None else self.lengths}.items():
            if len(part) != len(x):
                raise ValueError(f"There are {len(x)} examples, but {name} has {len(part)} rows.")
        lengths: Any = [None] * len(x)
        if self.lengths is not None:
            lengths = arguments.lengths(self.lengths, tf.zeros((len(x), len(x[0]), 0))).numpy()
        for row in self._chosen(len(x)) if whole else range(len(x)):
            if not (values := np.asarray(x[row])).ndim:
                raise ValueError("The inputs must be a batch, with an axis for the examples and at least one more.")
            number, label = row if whole else next(numbers), self.task.check_label(labels[row])
            # A model that takes any length sees each clip without its padding. For any other, the padding is frozen.
            end, frozen_from = (lengths[row], None) if self.victim.takes_any_length else (None, lengths[row])
            region = self._region(values, row, len(x) if whole else 1, frozen_from)
            rest = {name: part[row] for name, part in others.items()}
            yield Example(
                number, f"example {number}", values[:end], label, rest, None if region is None else region[:end]
            )

    def _region(self, x: np.ndarray, row: int, rows: int, length: int | None) -> np.ndarray | None:
        """Where the example `x`, which is one of `rows`, may change."""
        padding = self.victim.padding(x[None])
        if self.region is None and length is None and padding is None:
            return None
        free = np.ones(x.shape, bool) if padding is None else ~np.broadcast_to(padding[0], x.shape)
        if self.region is not None:
            aligned = regions.align(self.region, (rows, *x.shape))
            free &= aligned[row % len(aligned)]
        free[len(x) if length is None else length :] = False
        return free

    def _inputs(self, x: Any) -> tuple[Any, dict[str, Any]]:
        return arguments.split_inputs(x, self.victim.input, self.victim.input_names)


def _until_repeated(examples: Iterator[Example]) -> Iterator[Example]:
    """Refuses a stream once it has gone round twice, as an endless generator does."""
    seen: set[bytes] = set()
    in_a_row = 0
    for example in examples:
        in_a_row = in_a_row + 1 if (digest := example.digest()) in seen else 0
        seen.add(digest)
        if in_a_row > max(len(seen), _REPEATS):
            raise ValueError(f"The examples repeat. {_ENDLESS}")
        yield example


def _scaled(x: np.ndarray, value_range: Any) -> np.ndarray:
    """Brings a file's 8-bit pixels to the range that the model takes."""
    if x.dtype != np.uint8 or value_range is None or ranges.read(value_range) == (0, 255):
        return x
    low, high = ranges.read(value_range, needed_by="Reading 8-bit files")
    return (low + x / 255 * np.subtract(high, low)).astype(np.float32)


def _dense(*batch: Any) -> Any:
    """Pads ragged boxes."""
    return tf.nest.map_structure(lambda part: part.to_tensor(-1) if isinstance(part, tf.RaggedTensor) else part, batch)


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise ValueError("Evaluating needs inputs and their labels as a pair (x, y), with no sample weights.")
    return batch[0], batch[1]


def _indexable(values: Any) -> Any:
    """Arrays stay as they are, so that one that is mapped from a file is not read whole."""
    if isinstance(values, tf.RaggedTensor):
        return values.numpy()
    if isinstance(values, list | tuple) or (hasattr(values, "shape") and type(values).__module__.startswith("h5py")):
        return values
    if not np.ndim(values := np.asarray(values)):
        raise ValueError("The inputs and labels must be batches, with one row for each example.")
    return values
