"""What a handler may ask of a load, at one place in the state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from ckpt.core.box import Shape
from ckpt.core.manifest import Path
from ckpt.state.handler import Restore
from ckpt.state.live import StateContext
from ckpt.state.saved import SavedTree
from ckpt.state.tree import key_of_path, step_into

if TYPE_CHECKING:
    from ckpt.state.load_walk import LoadWalk

NOTHING: Any = object()
Owner = Literal["caller", "module", "object"]


class LoadContext(StateContext):
    """One place in the state that is being loaded. Its methods note what is to happen, and change no object.

    The members that docs/extending.md lists are public. The others serve ckpt's own handlers, and may change.
    """

    __slots__ = ("_walk", "given", "is_selected", "owner")

    def __init__(
        self, walk: LoadWalk, path: Path, key: str, is_selected: bool, owner: Owner = "caller", given: Any = NOTHING
    ) -> None:
        self._walk, self._live, self.path, self.key = walk, walk.live, path, key
        self.is_selected = is_selected
        """Whether `select` covers all of this place."""
        self.owner = owner
        """Whose containers these are. The caller's are updated in place, and any others are copied and handed back."""
        self.given = given
        """What was saved here, if that is part of a plain value saved further up."""

    @property
    def size(self) -> int:
        return self._live.ranks.size

    @property
    def saved(self) -> SavedTree:
        return self._walk.saved

    @property
    def same_ranks(self) -> bool:
        """Whether the checkpoint was saved by as many ranks as load it."""
        return self.size == self.saved.manifest.world_size

    @property
    def is_resume(self) -> bool:
        """Whether a manager starts its run with this load, which a later job will not repeat."""
        return self._walk.extra is not None and self._walk.extra.is_resume

    # What was saved at this place.

    def child(self, index: Any, container: object = {}, given: Any = NOTHING) -> LoadContext:
        """The context of an item of this place, which is a dict unless `container` says otherwise."""
        path, key = step_into(container, index, self.path, self.key)
        return LoadContext(self._walk, path, key, self.is_selected or self.selects(key), self.owner, given)

    def at(self, path: Path) -> LoadContext:
        """The context of a place anywhere below this one."""
        return LoadContext(self._walk, path, key_of_path(path), self.is_selected, self.owner)

    def load(self, template: Any, *, is_fixed: bool = False) -> Restore:
        """Load into a tree like the one that `export` gave. The function that is returned then gives the loaded tree.

        If `is_fixed`, as for a module, all its tensors are filled in place and it gains no items.
        """
        owner: Owner = "module" if is_fixed else "object"
        place = LoadContext(self._walk, self.path, self.key, self.is_selected, owner, self.given)
        return self._walk.visit(template, place)

    def has_value(self) -> bool:
        """Whether one plain value was saved here."""
        return self.given is not NOTHING or self._walk.key_of(self) in self.saved.manifest.values

    def value(self) -> Any:
        """The plain value that was saved here.

        If the ranks had their own and their number has changed, it is rank 0's, with a warning.
        """
        return self.given if self.given is not NOTHING else self._walk.read_value(self._walk.key_of(self))

    def value_of(self, rank: int | None = None) -> Any:
        """The plain value that `rank` saved here, with no warning. By default it is that of the first of `savers`."""
        if self.given is not NOTHING:
            return self.given
        self.ignore([key := self._walk.key_of(self)])
        return self.peek(key, self.savers()[0] if rank is None else rank)

    def savers(self) -> list[int]:
        """The ranks that saved a value of their own here, or else one that stands for all.

        The rank whose place in the saving job is nearest to this rank's place in the loading job comes first.
        """
        holders = self.saved.manifest.values[self._walk.key_of(self)].holders if self.given is NOTHING else [0]
        nearest = self.rank * self.saved.manifest.world_size // self.size
        return sorted(holders, key=lambda rank: abs(rank - nearest))

    # What was saved under a key of the checkpoint, wherever that lies.

    def want(self, tensor: Any, key: str) -> None:
        """Have this tensor, or this rank's boxes of it, filled in place from `key`."""
        self._walk.claimed.add(key)
        self._walk.items.add(key, self._walk.describer.describe(tensor, key))

    def may_resize(self, key: str) -> bool:
        return self._walk.items.may_resize(key)

    def allow_resizing(self, key: str) -> None:
        self._walk.items.allow_resizing(key)

    def want_zeros(self, padding: torch.Tensor) -> None:
        self._walk.items.add_padding(padding)

    def read_value(self, key: str) -> Any:
        return self._walk.read_value(key)

    def read_scalar(self, key: str, into: torch.Tensor) -> torch.Tensor:
        """Read a stored scalar now, for when what to allocate depends on it."""
        self.read_now(into, key)
        return into

    def read_now(self, tensor: Any, key: str) -> None:
        """Fill a small tensor, or boxes of one, without its counting as loaded."""
        self._walk.checkpoint.read(self._walk.describer.describe(tensor, key).shards(key))

    def peek(self, key: str, rank: int = 0) -> Any:
        """A saved value, without its counting as loaded."""
        return self._walk.checkpoint.value(key, rank)

    def ignore(self, keys: Iterable[str]) -> None:
        """Count these keys as loaded, so that they are not unexpected."""
        self._walk.claimed.update(keys)

    def is_loaded(self, key: str) -> bool:
        return key in self._walk.claimed

    def missing(self) -> set[str]:
        """The keys of the state that the checkpoint lacks. Ask while restoring."""
        return set(self._walk.missing)

    def selects(self, key: str) -> bool:
        """Whether `select` covers a key that the state has."""
        self._walk.selected.update(self._walk.selection.matching(key))
        return self._walk.selection.covers(key)

    def select_also(self, names: Sequence[str]) -> None:
        """Extend `select` to the names under which the checkpoint has what was selected.

        A saved key under them that the state lacks then counts as unexpected.
        """
        self._walk.widen_selection(names)

    def restorer_of(self, obj: object) -> Restore | None:
        """What `prepare` returned for another object of the state. Ask while restoring, when all are prepared."""
        return self._walk.restorers.get(id(obj))

    # What the user is to be told.

    def report_missing(self, key: str | None = None) -> None:
        self._walk.missing.append(self.key if key is None else key)

    def report_wrong_shape(self, key: str, saved: Shape, here: Shape) -> None:
        self._walk.items.wrong_shapes[key] = saved, here

    def warn(self, message: str) -> None:
        """Give a CheckpointWarning once the load has succeeded. The same message is given only once."""
        self._walk.warnings[message] = None
