"""The script's own hooks on a model's layers and parameters, which it may add or remove as it trains."""

from collections.abc import Iterator
from typing import Any

from torch.utils.hooks import RemovableHandle

from . import layers, traits

# Each table of hooks has the method that adds to it.
_OF_LAYERS = {
    "_forward_pre_hooks": "register_forward_pre_hook",
    "_forward_hooks": "register_forward_hook",
    "_backward_pre_hooks": "register_full_backward_pre_hook",
    "_backward_hooks": "register_full_backward_hook",
}
_OF_PARAMETERS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}

Hooks = dict[str, list[tuple[Any, bool]]]  # Each goes by its table, and says whether it takes keywords.


def of(model: Any) -> Hooks:
    return {
        label: [(each, key in getattr(owner, f"{name}_with_kwargs", ())) for key, each in own.items()]
        for label, owner, name, _ in _tables(model)
        if (own := _scripts(owner, name))
    }


def install(model: Any, wanted: Hooks) -> bool:
    """Return whether any has been added or removed."""
    now, has_changed = of(model), False
    for label, owner, name, register in _tables(model):
        if now.get(label, []) != wanted.get(label, []):
            for key in _scripts(owner, name):
                del getattr(owner, name)[key]
            for hook, takes_keywords in wanted.get(label, ()):
                getattr(owner, register)(hook, **({"with_kwargs": True} if takes_keywords else {}))
            has_changed = True
    return has_changed


def place_of(handle: RemovableHandle, model: Any) -> tuple[str, int] | None:
    for label, owner, name, _ in _tables(model):
        if getattr(owner, name) is handle.hooks_dict_ref() and handle.id in (own := _scripts(owner, name)):
            return label, list(own).index(handle.id)
    return None


def handle_at(place: tuple[str, int] | None, model: Any) -> RemovableHandle:
    """A handle without a place has already been used, and removes nothing."""
    if place is None:
        return RemovableHandle(model._forward_hooks)
    [(owner, name)] = ((owner, name) for label, owner, name, _ in _tables(model) if label == place[0])
    handle = RemovableHandle(getattr(owner, name))
    handle.id = list(_scripts(owner, name))[place[1]]
    return handle


def tables_of(layer: Any) -> list[Any]:
    return [getattr(layer, name) for name in _OF_LAYERS]


def is_a_librarys(hook: Any) -> bool:
    return not (_is_scripts(hook) or str(getattr(hook, "__module__", "")).startswith(__package__))


def _tables(model: Any) -> Iterator[tuple[str, Any, str, str]]:
    for owners, tables in ((model.named_modules(), _OF_LAYERS), (model.named_parameters(), _OF_PARAMETERS)):
        for label, owner in owners:
            for name, register in tables.items():
                yield f"{layers.label_of(label)}.{name}", owner, name, register


def _scripts(owner: Any, table: str) -> dict[int, Any]:
    return {key: each for key, each in (getattr(owner, table) or {}).items() if _is_scripts(each)}


def _is_scripts(hook: Any) -> bool:
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return traits.is_scripts(code.co_filename) if code else traits.is_in_script(type(hook))
