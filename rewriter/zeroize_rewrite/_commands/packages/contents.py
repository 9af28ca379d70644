"""What there is to harden in an opened package: its own tree, or that of each image in it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from msgspec import structs

from zeroize_rewrite._reports.package import ContainerImage
from zeroize_rewrite._reports.text import printable_path
from zeroize_rewrite._system.root import Root

from .formats.layers import UnpackedImage
from .formats.oci import AddedLayer, ImageLayout
from .harden import TreeHardener, TreeResult
from .heap_wipe import HeapWipe, plan_heap_wipe
from .listings import Identity
from .needs import LibrarySources
from .survey import Surveyor, TreeSurvey
from .tree import Tree
from .workspace import Workspace


@dataclass
class Contents(ABC):
    surveys: list[TreeSurvey]
    signatures: list[str] = field(default_factory=list)  # beside those of the container
    images: list[ContainerImage] = field(default_factory=list)  # once it is hardened
    gaps: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)

    @abstractmethod
    def harden(self, hardener: TreeHardener, identity: Identity | None, root: Root | None) -> TreeResult:
        """The changes in the result are to the package's own tree."""


class FileContents(Contents):
    def harden(self, hardener: TreeHardener, identity: Identity | None, root: Root | None) -> TreeResult:
        (survey,) = self.surveys
        system = root or (survey.tree if is_root(survey.tree) else None)
        return hardener.harden(LibrarySources((survey,), system), identity)


def is_root(tree: Tree) -> bool:
    return not tree.only and (tree.has_glibc or tree.has_musl)


class ImageContents(Contents):
    def __init__(self, tree: Tree, surveyor: Surveyor, workspace: Workspace, wipes_heap: bool) -> None:
        self._layout = layout = ImageLayout(tree, workspace)
        shown = tree.shown.removesuffix("!/").removesuffix("/") + "!/"
        self._images = [UnpackedImage(image, shown, workspace) for image in layout.images.values()]
        super().__init__([surveyor.survey(image.tree, workspace) for image in self._images], gaps=layout.gaps)
        for survey in self.surveys if wipes_heap else ():
            survey.choose_allocators()
        self._wipes = [
            plan_heap_wipe(image.tree, survey.heap_users, image.environment, workspace) if wipes_heap else HeapWipe()
            for image, survey in zip(self._images, self.surveys, strict=True)
        ]
        self.gaps += [text for wipe in self._wipes for text in wipe.gaps]
        self.notes += [text for wipe in self._wipes for text in wipe.notes]
        if others := sorted(layout.other_platforms - {"unknown/unknown"}):
            self.notes.append(f"the images for {', '.join(others)} stay as they are")
            self.limits.append("the images for other platforms stay stock")
        self.limits += [text for wipe in self._wipes for text in wipe.limits]
        changing = [
            image.stock.id
            for image, survey, wipe in zip(self._images, self.surveys, self._wipes, strict=True)
            if survey.chosen() or wipe.changes or wipe.variables
        ]
        self.signatures = [digest for digest, each in layout.outdated_referrers(changing).items() if each.is_signature]

    @property
    def name(self) -> Identity | None:
        """A layout's reference may be a whole name, or only a tag."""
        names = self._images[0].stock.names
        name, _, tag = (names[0] if names else "").rpartition(":")
        if names and "/" in tag:
            return names[0], None
        return (name, tag) if names else None

    def harden(self, hardener: TreeHardener, identity: Identity | None, root: Root | None) -> TreeResult:
        result, layers = TreeResult(), dict[str, AddedLayer]()
        for image, survey, wipe in zip(self._images, self.surveys, self._wipes, strict=True):
            library_path = image.environment.get("LD_LIBRARY_PATH", "")
            own = hardener.harden(LibrarySources((survey,), root or image.tree, library_path), None)
            own.members = [structs.replace(member, image=image.stock.id) for member in own.members]
            result.include(own)
            if own.changes or wipe.changes or wipe.variables:
                layers[image.stock.id] = image.layer(own.changes | wipe.changes, wipe.variables)
            layer = layers.get(image.stock.id)
            self.images.append(
                ContainerImage(
                    names=[printable_path(name.encode(errors="replace").decode()) for name in image.stock.names],
                    input_id=image.stock.id,
                    output_id=layer.image_id if layer else image.stock.id,
                    layer=layer.digest if layer else None,
                    wipes_heap=wipe.is_on,
                )
            )
        if layers:
            result.changes = self._layout.with_layers(layers)
        outdated = self._layout.outdated_referrers(layers)
        result.dropped_signatures += [digest for digest, each in outdated.items() if each.is_signature]
        if any(not each.is_signature for each in outdated.values()):
            result.notes.append("attestations of the stock image were left out, as they are not true of this one")
        return result
