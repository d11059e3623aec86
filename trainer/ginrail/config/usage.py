"""Which bindings a run uses. Gin ignores the others without a word."""

import inspect
from collections.abc import Iterator, Sequence

from ginrail.config import registry
from ginrail.config.statements import Binding, Macro, Reference, leaves, scoped
from ginrail.errors import UsageError, did_you_mean

_TRAINER = Reference("", "Trainer", called=True)


class Reach:
    """What the Trainer refers to, directly or not, under these bindings."""

    def __init__(self, bindings: dict[str, Binding], modules: Sequence[str]) -> None:
        self._bindings, self._modules = bindings, modules
        self.used: set[str] = set()
        # For each reference, the parameters that are bound.
        self.references: dict[Reference, set[str]] = {}
        self._macros: set[tuple[str, str]] = set()
        self._follow(_TRAINER)
        if "Trainer.optimizer" not in bindings:
            self._follow(Reference("", "Adam", called=False))
        for binding in bindings.values():
            # The user's code can call its own configurables without a reference.
            if binding.parameter and not registry.is_ours(self._find(binding.selector)):
                self._follow(Reference(binding.scope, binding.selector, called=False))

    def missing(self) -> Iterator[str]:
        for reference, bound in self.references.items():
            found = self._find(reference.selector)
            for name, parameter in registry.parameters(found).items() if reference.called else ():
                is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
                if (
                    parameter.default is inspect.Parameter.empty
                    and not is_variadic
                    and name not in bound
                ):
                    yield f"{scoped(reference.scope, reference.selector)}.{name}"

    def _find(self, selector: str) -> object:
        return registry.find(selector, self._modules)

    def _follow(self, reference: Reference) -> None:
        if reference in self.references:
            return
        bound = self.references[reference] = set()
        for binding in self._bindings.values():
            in_scope = not binding.scope or f"{reference.scope}/".startswith(f"{binding.scope}/")
            if binding.parameter and in_scope and binding.selector == reference.selector:
                bound.add(binding.parameter)
                self._use(binding, reference.scope)

    def _use(self, binding: Binding, scope: str) -> None:
        self.used.add(binding.key)
        for leaf in leaves(binding.value):
            if isinstance(leaf, Reference):
                self._follow(Reference(leaf.scope or scope, leaf.selector, leaf.called))
            elif isinstance(leaf, Macro) and (leaf.name, scope) not in self._macros:
                self._macros.add((leaf.name, scope))
                if leaf.name in self._bindings:
                    self._use(self._bindings[leaf.name], scope)


def bindings_in_use(statements: Sequence[Binding], modules: Sequence[str]) -> dict[str, Binding]:
    """The last binding of each key, without those that a later choice made idle, such as Adam's
    after a switch to SM3. One that was never of use is a mistake."""
    bindings: dict[str, Binding] = {}
    once_used: set[int] = set()
    for binding in statements:
        bindings[binding.key] = binding
        if not binding.is_flag:
            once_used |= {id(bindings[key]) for key in Reach(bindings, modules).used}
    reach = Reach(bindings, modules)
    for key, binding in bindings.items():
        if key not in reach.used and id(binding) not in once_used:
            raise UsageError(f"{binding.where}: {_why_unused(binding, bindings, reach)}")
    for key in reach.missing():
        raise UsageError(f"{key} has no value. Bind it in the config, or with --gin.{key}=...")
    return {key: binding for key, binding in bindings.items() if key in reach.used}


def _why_unused(binding: Binding, bindings: dict[str, Binding], reach: Reach) -> str:
    if not binding.parameter:
        wanted = {
            x.name for b in bindings.values() for x in leaves(b.value) if isinstance(x, Macro)
        }
        trainer = {f"Trainer.{name}" for name in registry.parameters(registry.LIBRARY["Trainer"])}
        hint = did_you_mean(binding.key, wanted - {binding.key})
        hint = hint or did_you_mean(f"Trainer.{binding.key}", trainer) or " Remove it."
        return f"This defines a macro '{binding.key}' that the run never uses.{hint}"
    targets = {scoped(reference.scope, reference.selector) for reference in reach.references}
    hint = did_you_mean(binding.target, targets) or " Refer to it, or remove the binding."
    return f"{binding.key} has no effect, since the run never uses @{binding.target}.{hint}"
