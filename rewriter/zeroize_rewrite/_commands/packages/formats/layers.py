"""An image's file system, made from its layers; and one more layer to put on them."""

import copy
import os
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from zeroize_rewrite._batch.cache import file_digest
from zeroize_rewrite._commands.packages.tree import Changes, Tree
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._errors import InputError

from .compression import GZIP
from .oci import AddedLayer, StockImage, encode
from .stage import Stage
from .tars import TarMember, new_header, unpack_tar, write_tar

_CREATED_BY = "zeroize-rewrite"


class UnpackedImage:
    def __init__(self, image: StockImage, shown: str, workspace: Workspace) -> None:
        self.stock, self._workspace = image, workspace
        self._members: dict[str, TarMember] = {}
        stage = Stage(workspace.new_path(), is_image=True)
        for layer, expected in zip(image.layers, image.config.rootfs.diff_ids or (), strict=True):
            stage.begin_layer()
            unpacked = unpack_tar(layer, stage, workspace.quota, self._members)
            if expected.startswith("sha256:") and expected != f"sha256:{unpacked.sha256}":
                raise InputError(f"its layer {expected} does not have that digest; get an intact copy")
            self._members = unpacked.members
        self.tree = Tree(stage.folder, shown)
        self._variables = (image.config.config and image.config.config.env) or []
        self.environment = dict(variable.partition("=")[::2] for variable in self._variables)

    def layer(self, changes: Changes, variables: Mapping[str, str]) -> AddedLayer:
        plain, blob = self._workspace.new_path(), self._workspace.new_path()
        with plain.open("wb") as output:
            write_tar(output, self._layer_members(changes))
        with plain.open("rb") as source, blob.open("wb") as file, GZIP.writer(file) as output:
            while chunk := source.read(1 << 20):
                output.write(chunk)
        config = copy.deepcopy(self.stock.document)
        config["rootfs"]["diff_ids"] = [*(self.stock.config.rootfs.diff_ids or ()), f"sha256:{file_digest(plain)}"]
        if config.get("history"):  # it has an entry for each layer, or none. The date stays, as must the bytes.
            config["history"].append(
                {key: config[key] for key in ("created",) if key in config} | {"created_by": _CREATED_BY}
            )
        if variables:
            kept = [each for each in self._variables if each.partition("=")[0] not in variables]
            config["config"] = (config.get("config") or {}) | {"Env": [*kept, *map("=".join, variables.items())]}
        return AddedLayer(blob, f"sha256:{file_digest(blob)}", encode(config))

    def _layer_members(self, changes: Changes) -> Iterator[tuple[tarfile.TarInfo, Path | None]]:
        # An overlay takes a folder's owner and mode from the highest layer that has it, so each is stated again.
        for folder in sorted({str(parent) for name in changes for parent in Path(name).parents} - {"."}):
            if os.path.lexists(self.tree.folder / folder) and not (self.tree.folder / folder).is_dir():
                raise InputError(f"its /{folder} is not a folder; pass --no-heap-wipe")
            stock = self._members.get(folder)
            is_stated = stock and stock.header.isdir() and (self.tree.folder / folder).is_dir()
            yield _named(stock.header if stock and is_stated else new_header(folder, is_folder=True), folder), None
        for (first, *others), content in self.tree.grouped(changes):
            header = self._members[first].header if first in self.tree.by_name else new_header(first)
            yield _named(header, first), content
            for name in others:
                link = _named(header, name)
                link.type, link.linkname = tarfile.LNKTYPE, first
                yield link, None


def _named(header: tarfile.TarInfo, name: str) -> tarfile.TarInfo:
    named = copy.copy(header)
    named.name = name
    return named
