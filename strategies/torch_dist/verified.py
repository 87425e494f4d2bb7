"""Reads what the torch_dist backend wrote: through the manifest, with checksums, and without unpickling anything."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ckpt.core.errors import CorruptCheckpointError
from ckpt.core.manifest import MANIFEST, Manifest, StoredFile
from ckpt.storage import Storage
from ckpt.storage.whole_files import check_whole_file
from ckpt.strategies.safetensors.load import SafetensorsCheckpoint
from ckpt.strategies.torch_dist.file import INDEX_SUFFIX, METADATA, VALUES, DistcpFile


class TorchDistCheckpoint(SafetensorsCheckpoint):
    """The reader of the torch_dist backend. Its shards are placed and cut into blocks as in the default backend."""

    def __init__(self, storage: Storage, manifest: Manifest) -> None:
        super().__init__(storage, manifest)
        self._distcp: dict[int, DistcpFile] = {}

    def data_file(self, role: str, rank: int) -> Any:
        if role != "tensors":
            return super().data_file(role, rank)
        if (index := self._index(rank)) is None:
            raise CorruptCheckpointError(f"{self.storage.describe(MANIFEST)} lists no tensors of rank {rank}.")
        if rank not in self._distcp:
            # Tied to one block, so that in a whole load a single rank does it.
            on_start = self._check_torchs_files if not any(map(self._index, range(rank))) else lambda: None
            self._distcp[rank] = DistcpFile(self.storage, index, on_start)
        return self._distcp[rank]

    def verify(self) -> None:
        super().verify()
        indexes = (file for file in self.manifest.files if file.name.endswith(INDEX_SUFFIX))
        files = (DistcpFile(self.storage, index, lambda: None) for index in indexes)
        with ThreadPoolExecutor(self.storage.read_threads) as pool:
            list(pool.map(DistcpFile.verify_all, files))

    def _index(self, rank: int) -> StoredFile | None:
        return next((file for file in self._files.of(rank) if file.name.endswith(INDEX_SUFFIX)), None)

    def _check_torchs_files(self) -> None:
        """Verify the files that only torch reads, since torch would not notice damage in them."""
        for file in self._files.of(0):
            if file.name in (METADATA, VALUES):
                check_whole_file(self.storage, file)
