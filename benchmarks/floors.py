"""What the machine can do: the same bytes moved by the system's calls alone, with no format and no safeguard."""

import os
from concurrent.futures import ThreadPoolExecutor

from portable_ckpt._storage.system import reserve, start_writeback
from portable_ckpt._storage.threads import thread_count
from portable_ckpt._transfer.memory import as_buffer

AVAILABLE = hasattr(os, "preadv")
CHUNK, STEP = 8 << 20, 1 << 20


def chunks_of(model):
    """A model's or a dict's tensors in pieces, each with its place in a file that holds nothing else."""
    chunks, position = [], 0
    for tensor in (model if isinstance(model, dict) else model.state_dict()).values():
        memory = as_buffer(tensor, tensor.nbytes)
        chunks += [(memory[at : at + CHUNK], position + at) for at in range(0, len(memory), CHUNK)]
        position += len(memory)
    return chunks


def in_threads(work, chunks):
    count, rest = thread_count(1 << 30), iter(chunks)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: work(rest), range(count)))


def write_and_sync(chunks, path):
    def write(share):
        for memory, position in share:
            os.pwrite(file.fileno(), memory, position)
            if len(memory) >= STEP:
                start_writeback(file.fileno(), position, len(memory))

    with open(path, "wb") as file:
        reserve(file.fileno(), sum(len(memory) for memory, _ in chunks))
        in_threads(write, chunks)
        os.fsync(file.fileno())


def read_twice(chunks, path):
    """Once to nowhere, as a check of the file must, and once into the model."""

    def skim(share):
        scratch = memoryview(bytearray(STEP))
        for memory, position in share:
            for at in range(0, len(memory), STEP):
                os.preadv(file.fileno(), [scratch[: len(memory) - at]], position + at)

    def fill(share):
        for memory, position in share:
            os.preadv(file.fileno(), [memory], position)

    with open(path, "rb") as file:
        in_threads(skim, chunks)
        in_threads(fill, chunks)
