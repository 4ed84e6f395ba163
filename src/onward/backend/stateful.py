"""The one protocol of state, which Onward's parts share with torch's and the user's."""

from typing import Any, Protocol, TypeGuard


class Stateful(Protocol):
    """After `load_state_dict` it acts as it did when `state_dict` was called, whatever it has done since."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def is_stateful(thing: object) -> TypeGuard[Stateful]:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def stable_repr(value: object) -> str:
    """The same in every process, though the order of a set of strings is not."""
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(stable_repr, value)))}}}"
    if type(value) is tuple and any(isinstance(each, set | frozenset | tuple) for each in value):
        return f"({', '.join(map(stable_repr, value))}{',' * (len(value) == 1)})"
    return repr(value)
