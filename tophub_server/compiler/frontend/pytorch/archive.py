"""Takes the graph's JSON and the raw weights out of a `.pt2` file.

PyTorch's own loader unpickles the sample inputs and any weight that asks for it, and loads compiled
libraries. None of those is opened here.
"""

import json
import zipfile
from typing import Any

import psutil
import torch
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import deserialize_scalar_type

from tophub_server.core.errors import BadInput

_PROGRAM = "models/model.json"
_SAVE_AGAIN = "write it with torch.export.save of PyTorch 2.9 or later"


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._storages = file, dict[str, torch.UntypedStorage]()
        # Every entry is in one folder, which is named as the file first was.
        self._entries = {each.filename.partition("/")[2]: each for each in file.infolist()}
        size = sum(each.file_size for each in file.infolist())
        if size > psutil.virtual_memory().total:
            raise BadInput(f"it holds {size / 2**30:,.0f} GiB, more than this machine's memory")
        if _PROGRAM not in self._entries:
            raise BadInput(f"it is {self._other_kind()}; {_SAVE_AGAIN}")
        if any(f"data/{kind}/model.pt" in self._entries for kind in ("weights", "constants")):
            raise BadInput(
                f"its weights are pickled, so reading them could run code; {_SAVE_AGAIN}"
            )
        self.program: dict[str, Any] = json.loads(self._read(_PROGRAM))
        if (major := self.program["schema_version"]["major"]) != SCHEMA_VERSION[0]:
            raise BadInput(
                f"it has schema {major}, and PyTorch {torch.__version__} has {SCHEMA_VERSION[0]}"
            )
        self._payloads = {
            name: (f"data/{kind}", payload)
            for kind in ("weights", "constants")
            for name, payload in json.loads(self._read(f"data/{kind}/model_{kind}_config.json"))[
                "config"
            ].items()
        }

    def weight(self, name: str) -> torch.Tensor:
        folder, payload = self._payloads[name]
        if payload["use_pickle"]:
            raise BadInput(
                f"its weight {name} is pickled, so reading it could run code; "
                "export the model with plain tensors"
            )
        entry, kind = f"{folder}/{payload['path_name']}", payload["tensor_meta"]
        if entry not in self._storages:
            data = bytearray(self._read(entry))
            flat = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0)
            self._storages[entry] = flat.untyped_storage()
        flat = torch.empty(0, dtype=deserialize_scalar_type(kind["dtype"]))
        sizes, strides = ([each["as_int"] for each in kind[key]] for key in ("sizes", "strides"))
        try:
            return flat.set_(self._storages[entry]).as_strided(
                sizes, strides, kind["storage_offset"]["as_int"]
            )
        except RuntimeError:
            raise BadInput(f"it lacks the values of its weight {name}") from None

    def _read(self, name: str) -> bytes:
        return self._file.read(self._entries[name])

    def _other_kind(self) -> str:
        if any(name.startswith("data/aotinductor/") for name in self._entries):
            return "a compiled package of AOTInductor, which is code"
        if "data.pkl" in self._entries:
            return "a pickle of torch.save or TorchScript, so reading it could run code"
        if "serialized_exported_program.json" in self._file.namelist():
            return "of an older PyTorch, whose weights are pickled"
        return f"an archive without {_PROGRAM}"
