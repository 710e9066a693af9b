"""Dealing independent pieces of work to the devices and workers of a `tf.distribute` strategy."""

import collections
import concurrent.futures
import queue
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tensorflow as tf


class Team:
    """The devices of a strategy; by default, of the one in scope.

    Each piece runs whole on one device, so its result does not depend on how many there are.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy or tf.distribute.get_strategy()
        self._size = self.strategy.num_replicas_in_sync
        self._own = [0]
        if self._size > 1:
            numbers = self.strategy.experimental_distribute_values_from_function(lambda c: c.replica_id_in_sync_group)
            self._own = [int(number) for number in self.strategy.experimental_local_results(numbers)]

    @property
    def rank(self) -> int:
        """The number of this worker's first device. It is 0 on the worker that should write results."""
        return self._own[0]

    def map[Item, Result](self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields the results of this worker's share, in order. Every worker must be given all the items."""
        share = (item for index, item in enumerate(items) if index % self._size in self._own)
        if len(self._own) == 1:
            yield from map(function, share)
            return
        free: queue.SimpleQueue[str] = queue.SimpleQueue()
        for place in self.strategy.extended.worker_devices:
            free.put(place)

        def run(item: Item) -> Result:
            place = free.get()
            try:
                with self.strategy.scope(), tf.device(place):
                    return function(item)
            finally:
                free.put(place)

        pool = concurrent.futures.ThreadPoolExecutor(len(self._own))
        pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
        try:
            for item in share:
                pending.append(pool.submit(run, item))
                if len(pending) > len(self._own):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def gather(self, message: Callable[[], bytes]) -> list[bytes] | None:
        """Returns every worker's message, or `None` if this worker is the only one."""
        if len(self._own) == self._size:
            return None
        own = message()
        words = np.frombuffer(own + bytes(-len(own) % 4), np.int32)  # TensorFlow cannot gather uint8.

        def gathered(values: np.ndarray) -> np.ndarray:
            parts = self.strategy.experimental_distribute_values_from_function(
                lambda context: tf.constant(values if context.replica_id_in_sync_group == self.rank else values[:1])
            )
            return self.strategy.gather(parts, 0).numpy()

        # Each message is its length and then its words. A worker's other devices send only a length of 0.
        stream, messages = gathered(np.concatenate([[0, len(own)], words], dtype=np.int32)), []
        while len(stream):
            size, stream = int(stream[0]), stream[1:]
            messages += [stream[: -(-size // 4)].tobytes()[:size]] if size else []
            stream = stream[-(-size // 4) :]
        return messages
