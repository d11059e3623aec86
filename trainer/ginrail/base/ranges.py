"""Annotations of options: their ranges, and which may change on resume."""

import dataclasses
import enum
import math
import re
from typing import Annotated, Any, TypeVar, get_args

from annotated_types import Ge, Gt, Le, Lt

from ginrail.base.errors import UsageError, did_you_mean

# For a number of steps or a limit, where a huge one or infinity means never.
AnyCount = Annotated[int, Ge(1)]
AnyPositive = Annotated[float, Gt(0)]
# Arrays are indexed by int32.
Count = Annotated[AnyCount, Lt(2**31)]
Natural = Annotated[int, Ge(0)]
# Of layers, or of anything else that is traced once for each.
MAX_DEPTH = 1024
Depth = Annotated[AnyCount, Le(MAX_DEPTH)]
Positive = Annotated[AnyPositive, Lt(math.inf)]
NonNegative = Annotated[float, Ge(0), Lt(math.inf)]
Rate = Annotated[float, Ge(0), Lt(1)]
Fraction = Annotated[float, Gt(0), Le(1)]


class Trait(enum.Enum):
    # It decides how a run is computed, reported or kept, and not what it learns.
    MAY_CHANGE = enum.auto()
    # It says where something lies, so hosts may differ in it too.
    LOCATION = enum.auto()
    # Loading a config makes it absolute, so that it holds anywhere.
    ABSOLUTE = enum.auto()


T = TypeVar("T")
# As in `chunk_size: MayChange[int]`: a run resumes with another value, and shows the change.
MayChange = Annotated[T, Trait.MAY_CHANGE]
Location = Annotated[T, Trait.MAY_CHANGE, Trait.LOCATION]
# A file, a folder or tfds:NAME. It may move, since the data's fingerprint is compared instead.
DataPath = Location[Annotated[str, Trait.ABSOLUTE]]
RunPath = Annotated[str, Trait.ABSOLUTE]


def parts_of(annotation: Any, kind: type[T]) -> set[T]:
    """What an annotation holds of one kind, at any depth, such as the strings of its Literals."""
    if isinstance(annotation, kind):
        return {annotation}
    return {found for part in get_args(annotation) for found in parts_of(part, kind)}


def traits_of(annotation: Any) -> set[Trait]:
    return parts_of(annotation, Trait)


def checked(name: str, value: Any, annotation: Any, shown: Any = None) -> Any:
    """Returns `value` in the annotation's type (1e5 becomes 100000), or says why it can't be."""
    import pydantic

    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    try:
        # In a tuple, since a bare dataclass would refuse the config.
        adapter: Any = pydantic.TypeAdapter(tuple[annotation], config=config)
    except Exception:
        return value  # An annotation that describes behaviour, such as a protocol.
    try:
        typed = adapter.validate_python((value,))[0]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        if isinstance(value, dict) and all(isinstance(key, int | float) for key in value) and value:
            # An error of one of its entries lies deeper than that of a value that is no dict.
            first = max(error.errors(), key=lambda x: len(x["loc"]))
            if first["input"] is value:
                raise UsageError(_no_stages(name, value)) from None
        reason = re.sub(r"^Input|^\w+(?= should)", "it", first["msg"]).partition(", unable")[0]
        reason = reason.replace("less than inf", "finite")
        choices = parts_of(annotation, str) if first["type"] == "literal_error" else ()
        hint = did_you_mean(str(first["input"]), choices)
        raise UsageError(f"{name} is {repr(shown or value)[:200]}, but {reason}.{hint}") from None
    if isinstance(value, bool) and not isinstance(typed, bool):
        raise UsageError(f"{name} is {value}, but it should be a number.")
    return typed


def _no_stages(name: str, stages: dict[Any, Any]) -> str:
    return (
        f"{name} is {repr(stages)[:200]}, but only Trainer.batch_size, Text.seq_len, "
        "Mixture.weights and a schedule's height have stages. Give it one value for all, as in "
        f"--gin.{name}={[*stages.values()][-1]!r}."
    )


def check_fields(instance: Any) -> None:
    """Checks the numbers and strings in a dataclass that was built without a config."""
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if isinstance(value, int | float | str) and value != field.default:
            value = checked(f"{type(instance).__name__}.{field.name}", value, field.type)
            object.__setattr__(instance, field.name, value)
