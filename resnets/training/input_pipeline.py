"""Supplies the compiled training loop with the batches of consecutive steps."""

import collections
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from resnets.data.examples import Examples
from resnets.data.order import get_example_indices
from resnets.data.streamed import StreamedExamples
from resnets.training import distributed

# A GPU starts a transfer after the steps that are already queued, so one would not overlap.
_PREFETCHED_BATCHES = 2


@dataclass(frozen=True)
class InMemoryLoader:
    """The whole training set is on every device, and a batch is a row of indices into it."""

    example_count: int
    seed: int
    batch_size: int
    max_steps = 200

    def get_shapes(self) -> Any:
        return jax.ShapeDtypeStruct((self.max_steps, self.batch_size), np.int32)

    def load_batches(self, start: int, step_count: int) -> Any:
        positions = start * self.batch_size, (start + step_count) * self.batch_size
        indices = get_example_indices(self.seed, self.example_count, *positions)
        return np.resize(indices, (self.max_steps, self.batch_size))

    def close(self) -> None:
        pass


class StreamingLoader:
    """Each process decodes its rows of a batch, and transfers them during earlier steps."""

    def __init__(
        self,
        examples: StreamedExamples,
        seed: int,
        batch_size: int,
        total_steps: int,
        sharding: NamedSharding,
    ) -> None:
        self._examples, self._seed = examples, seed
        self._batch_size, self._total_steps = batch_size, total_steps
        self._local_rows = distributed.get_local_rows(sharding, batch_size)
        self._sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
        self._executor = ThreadPoolExecutor(1)
        self._stream: Generator[Examples] | None = None
        self._transfers: collections.deque[Future[Any]] = collections.deque()
        self._next_step: int | None = None

    def get_shapes(self) -> Any:
        rows, side = (1, self._batch_size), self._examples.resize_and_crop.size
        return (
            jax.ShapeDtypeStruct((*rows, side, side, 3), np.uint8, sharding=self._sharding),
            jax.ShapeDtypeStruct(rows, np.int32, sharding=self._sharding),
        )

    def load_batches(self, start: int, step_count: int) -> Any:
        if start != self._next_step:
            self.close()
            steps = range(start, self._total_steps)
            self._stream = self._examples.iterate_training_batches(
                self._seed, self._batch_size, steps, self._local_rows
            )
        while len(self._transfers) <= _PREFETCHED_BATCHES:
            self._transfers.append(self._executor.submit(self._transfer_batch, self._stream))
        self._next_step = start + 1
        return self._transfers.popleft().result()

    def _transfer_batch(self, stream: Any) -> Any:
        batch = next(stream)
        local = batch.images[None], batch.labels[None]
        return jax.make_array_from_process_local_data(self._sharding, local)

    def close(self) -> None:
        """Ends the decoding threads and processes."""
        while self._transfers:
            self._transfers.pop().cancel()
        if self._stream:  # A running generator cannot be closed, so this queues behind a transfer.
            self._executor.submit(self._stream.close).result()
        self._stream = self._next_step = None
