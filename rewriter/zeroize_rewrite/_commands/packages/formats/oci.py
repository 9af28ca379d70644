"""The documents of a container image: an OCI layout, Docker's manifest.json, or both, as `docker save` writes them."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from zeroize_rewrite._commands.packages.tree import Changes, Tree
from zeroize_rewrite._commands.packages.workspace import Workspace
from zeroize_rewrite._errors import InputError

_INDEXES = ("application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json")
_LAYER_FOR_MANIFEST = {
    "application/vnd.oci.image.manifest.v1+json": "application/vnd.oci.image.layer.v1.tar+gzip",
    "application/vnd.docker.distribution.manifest.v2+json": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}
_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_NAMES = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
_TAG_OF_REFERRER = re.compile(r"(?:.*:)?sha256-([0-9a-f]{64})(?:\.\w+)?")  # cosign's, and that of a list of referrers
_SIGNED = re.compile(r"cosign|sigstore|notary|signature|dsse|\.(sig|att)\b")
_PLATFORM = "linux/amd64"
_LARGEST_DOCUMENT, _MOST_INDEXES_DEEP = 16 << 20, 8
_ANY = "any"  # `cosign save` does not say which image a signature is of

Json = dict[str, Any]
_Model = TypeVar("_Model")


class OciPlatform(msgspec.Struct):
    os: str = "unknown"
    architecture: str = "unknown"

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(msgspec.Struct, rename="camel"):
    media_type: str
    digest: Annotated[str, msgspec.Meta(pattern=r"^(sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128})\Z")]
    artifact_type: str | None = None
    annotations: dict[str, str] | None = None
    platform: OciPlatform | None = None


class OciIndex(msgspec.Struct):
    manifests: list[Descriptor] | None


class OciManifest(msgspec.Struct, rename="camel"):
    config: Descriptor
    layers: list[Descriptor] | None = None
    artifact_type: str | None = None
    subject: Descriptor | None = None


class RunSettings(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None


class LayerDigests(msgspec.Struct):
    diff_ids: list[str] | None = None


class OciConfig(OciPlatform):
    rootfs: LayerDigests = msgspec.field(default_factory=LayerDigests)
    config: RunSettings | None = None
    history: list[Json] | None = None


class DockerEntry(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]
    repo_tags: list[str] | None = None


@dataclass
class StockImage:
    id: str
    document: Json
    config: OciConfig
    layers: list[Path]
    names: list[str] = field(default_factory=list)
    described_by: set[str] = field(default_factory=set)  # the digests of its manifests, and of the indexes above them


@dataclass(frozen=True)
class AddedLayer:
    blob: Path
    digest: str
    config: bytes  # the image's new one

    @property
    def image_id(self) -> str:
        return digest_of(self.config)


@dataclass(frozen=True)
class Referrer:
    """A signature, an attestation or a bill of materials, which speaks of one manifest by its digest."""

    subject: str
    is_signature: bool


def is_image(tree: Tree) -> bool:
    if {"oci-layout", "index.json"} <= tree.by_name.keys():
        return True
    return bool(re.match(r'\s*\[\s*\{.*"Layers"\s*:', tree.text("manifest.json"), re.DOTALL))


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def encode(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


class ImageLayout:
    def __init__(self, tree: Tree, workspace: Workspace) -> None:
        self._tree, self._workspace = tree, workspace
        self.images: dict[str, StockImage] = {}
        self.other_platforms: set[str] = set()
        self.gaps: list[str] = []
        self._referrers: dict[str, Referrer] = {}
        self._image_of_manifest: dict[str, str] = {}
        if tree.file("index.json"):
            for descriptor in self._read("index.json", OciIndex)[1].manifests or ():
                self._follow(descriptor, (), ())
        if tree.file("manifest.json"):
            for entry in self._read("manifest.json", list[DockerEntry])[1]:
                self._add_image(entry.config, entry.layers, entry.repo_tags or ())
        if not self.images:
            others = f", only for {', '.join(sorted(self.other_platforms))}" if self.other_platforms else ""
            raise InputError(f"it holds no image for {_PLATFORM}{others}; save it again with --platform {_PLATFORM}")

    def outdated_referrers(self, image_ids: Collection[str]) -> dict[str, Referrer]:
        """Gives the referrers that are no longer true once these images have changed, by digest."""
        changing = {digest for each in image_ids for digest in (_ANY, *self.images[each].described_by)}
        outdated: dict[str, Referrer] = {}
        while more := {
            key: each for key, each in self._referrers.items() if each.subject in changing and key not in outdated
        }:
            outdated |= more
            changing |= more.keys()
        return outdated

    def with_layers(self, layers: Mapping[str, AddedLayer]) -> Changes:
        """The changes to the layout that put each layer on the image with that id."""
        changes: Changes = {}
        for layer in layers.values():
            changes[_blob_name(layer.digest)] = layer.blob
            changes[_blob_name(layer.image_id)] = self._workspace.keep(layer.config)
        if self._tree.file("index.json"):
            index = self._renewed_index("index.json", layers, changes)
            changes["index.json"] = self._workspace.keep(encode(index))
        if self._tree.file("manifest.json"):
            changes |= self._renewed_for_docker(layers)
        return {name: new for name, new in changes.items() if name not in self._tree.by_name or "/" not in name}

    def _follow(self, descriptor: Descriptor, above: Sequence[str], names: Sequence[str]) -> None:
        annotations, digest = descriptor.annotations or {}, descriptor.digest
        names = [*names, *[annotations[key] for key in _NAMES if key in annotations][:1]]
        if len(above) > _MOST_INDEXES_DEEP:
            raise InputError(f"its indexes nest deeper than the limit of {_MOST_INDEXES_DEEP}")
        self._workspace.quota.spend(0)  # since indexes can list each other many times over
        subject = annotations.get("vnd.docker.reference.digest")
        if tag := _TAG_OF_REFERRER.fullmatch(names[-1] if names else ""):
            subject = f"sha256:{tag[1]}"
        elif annotations.get("kind", "").endswith(("cosign/sigs", "cosign/atts")):
            subject = _ANY
        described = f"{descriptor.artifact_type} {annotations.get('kind')} {tag and tag[0].rpartition(tag[1])[2]}"
        if self._tree.file(_blob_name(digest)) is None:  # `docker save` lists platforms that were never pulled
            if str(descriptor.platform) == _PLATFORM:
                self.gaps.append(f"it lists an image for {_PLATFORM} that it does not hold, {digest}")
        elif descriptor.media_type in _INDEXES:
            for inner in self._read_blob(descriptor, OciIndex).manifests or ():
                self._follow(inner, (*above, digest), names)
        elif descriptor.media_type in _LAYER_FOR_MANIFEST:
            manifest = self._read_blob(descriptor, OciManifest)
            subject = manifest.subject.digest if manifest.subject else subject
            types = [each.media_type for each in (manifest.config, *(manifest.layers or ()))]
            described += f" {manifest.artifact_type} {' '.join(types)}"
            if subject is None and manifest.config.media_type in _CONFIGS:
                self._add_manifest(descriptor, manifest, above, names)
        else:
            self.gaps.append(f"{digest} was not examined: its media type is {descriptor.media_type}")
        if subject:
            self._referrers[digest] = Referrer(subject, bool(_SIGNED.search(described)))

    def _add_manifest(
        self, descriptor: Descriptor, manifest: OciManifest, above: Sequence[str], names: Sequence[str]
    ) -> None:
        if descriptor.platform and str(descriptor.platform) != _PLATFORM:
            self.other_platforms.add(str(descriptor.platform))
            return
        self._check_blob(manifest.config)
        layers = manifest.layers or ()
        if image := self._add_image(
            _blob_name(manifest.config.digest), [_blob_name(each.digest) for each in layers], names
        ):
            for layer in layers:
                if "encrypted" in layer.media_type:
                    raise InputError("its layers are encrypted; decrypt it first")
                self._check_blob(layer)
            image.described_by |= {descriptor.digest, *above}
            self._image_of_manifest[descriptor.digest] = image.id

    def _add_image(self, config_name: str, layers: Sequence[str], names: Sequence[str]) -> StockImage | None:
        document, config = self._read(config_name, OciConfig)
        if str(config) != _PLATFORM:
            self.other_platforms.add(str(config))
            return None
        if len(layers) != len(config.rootfs.diff_ids or ()):
            raise InputError(f"{config_name} lists other layers than its manifest; get an intact copy")
        image_id = digest_of(self._file(config_name).read_bytes())
        image = self.images.setdefault(image_id, StockImage(image_id, document, config, [*map(self._file, layers)]))
        image.names = list(dict.fromkeys([*image.names, *names]))
        return image

    def _renewed_index(self, name: str, layers: Mapping[str, AddedLayer], changes: Changes) -> Json:
        index: Json = self._read(name, OciIndex)[0]
        outdated = self.outdated_referrers(layers)
        changing = {digest for each in layers for digest in self.images[each].described_by}
        kept = [each for each in index["manifests"] or () if each["digest"] not in outdated]
        for descriptor in (each for each in kept if each["digest"] in changing):
            if descriptor["mediaType"] in _INDEXES:
                document = self._renewed_index(_blob_name(descriptor["digest"]), layers, changes)
            else:
                layer = layers[self._image_of_manifest[descriptor["digest"]]]
                document = self._renewed_manifest(descriptor, layer)
                if "config.digest" in (descriptor.get("annotations") or {}):  # BuildKit's
                    descriptor["annotations"]["config.digest"] = layer.image_id
            content = encode(document)
            _point_at(descriptor, content)
            changes[_blob_name(descriptor["digest"])] = self._workspace.keep(content)
        return index | {"manifests": kept}

    def _renewed_manifest(self, descriptor: Json, layer: AddedLayer) -> Json:
        manifest: Json = self._read(_blob_name(descriptor["digest"]), OciManifest)[0]
        _point_at(manifest["config"], layer.config)
        added = {
            "mediaType": _LAYER_FOR_MANIFEST[descriptor["mediaType"]],
            "digest": layer.digest,
            "size": layer.blob.stat().st_size,
        }
        return manifest | {"layers": [*(manifest.get("layers") or ()), added]}

    def _renewed_for_docker(self, layers: Mapping[str, AddedLayer]) -> Changes:
        """`docker load` prefers these to the index, and would load the stock image."""
        entries, top_layers = self._read("manifest.json", list[DockerEntry])[0], dict[str, str]()
        for entry in entries:
            if layer := layers.get(digest_of(self._file(entry["Config"]).read_bytes())):
                entry["Config"] = _blob_name(layer.image_id)
                entry["Layers"].append(_blob_name(layer.digest))
                entry.pop("Parent", None)
                top_layers |= dict.fromkeys(entry.get("RepoTags") or (), layer.digest.partition(":")[2])
        changes: Changes = {"manifest.json": self._workspace.keep(encode(entries))}
        if self._tree.file("repositories"):
            tags = self._read("repositories", dict[str, dict[str, str]])[1]
            for name, by_tag in tags.items():
                by_tag.update({tag: top_layers.get(f"{name}:{tag}", old) for tag, old in by_tag.items()})
            changes["repositories"] = self._workspace.keep(encode(tags))
        return changes

    def _file(self, name: str) -> Path:
        path = None if "\0" in name else self._tree.file(name)
        if path is None:
            raise InputError(f"{name} is missing from it; get a copy with all its layers")
        return path

    def _read(self, name: str, model: type[_Model]) -> tuple[Any, _Model]:
        """Gives the raw document, so that a copy keeps unknown fields, and also its known fields, checked."""
        path = self._file(name)
        try:
            if path.stat().st_size > _LARGEST_DOCUMENT:
                raise ValueError(f"it is larger than the limit of {_LARGEST_DOCUMENT >> 20} MiB")
            document = json.loads(path.read_bytes())
            return document, msgspec.convert(document, model)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{name} cannot be read ({error}); get an intact copy") from None

    def _read_blob(self, descriptor: Descriptor, model: type[_Model]) -> _Model:
        self._check_blob(descriptor)
        return self._read(_blob_name(descriptor.digest), model)[1]

    def _check_blob(self, descriptor: Descriptor) -> None:
        algorithm, _, expected = descriptor.digest.partition(":")
        with self._file(_blob_name(descriptor.digest)).open("rb") as file:
            if hashlib.file_digest(file, algorithm).hexdigest() != expected:
                raise InputError(f"{_blob_name(descriptor.digest)} does not have that digest; get an intact copy")


def _point_at(descriptor: Json, content: bytes) -> None:
    descriptor.update(digest=digest_of(content), size=len(content))
    for stale in ("data", "urls"):
        descriptor.pop(stale, None)
