"""The `optimizer` and `scheduler` blocks, as one transform."""

import functools
from collections.abc import Callable, Collection

from fzero.interop.deepspeed import kinds
from fzero.interop.deepspeed.schedulers import SCHEDULERS, cycled_betas
from fzero.interop.deepspeed.settings import Settings, closest
from fzero.optim import recipes
from fzero.optim.schedules import Rate, Schedule
from fzero.optim.transform import Transform, Trusted
from fzero.optim.updates import AdamState
from fzero.tree import Tree

OPTIMIZERS = ("Adam", "AdamW", "Lion", "SGD")
_PARAMS = "optimizer.params."
_PASS_YOUR_OWN = "Leave out the optimizer and the scheduler, and pass fz.zero your own from fz.optim"


def optimizer_from(settings: Settings) -> Transform | None:
    """The config's optimizer with its scheduler. None if it leaves them to the script, or has a problem."""
    found = recipe_from(settings)
    return None if found is None else found[0](found[1])


def recipe_from(settings: Settings) -> tuple[Callable[[Rate], Transform], Rate] | None:
    """`optimizer_from` in two parts: a function from a rate to the optimizer, and the config's rate."""
    kind = _type_of(settings, "optimizer", OPTIMIZERS)
    scheduler = _type_of(settings, "scheduler", SCHEDULERS)
    if kind is None:
        if scheduler is not None and "optimizer.type" not in settings.problems:
            settings.refuse(
                "scheduler.type", f"needs an optimizer block, since the two are one transform. {_PASS_YOUR_OWN}"
            )
        return None

    def lr() -> float:
        return settings.get(_PARAMS + "lr")

    settings.ignore(_PARAMS + "lr", "the scheduler sets the rate")
    rate: Rate = lr() if scheduler is None else SCHEDULERS[scheduler](settings, lr)
    cycle = cycled_betas(settings, has_betas=kind != "SGD") if scheduler == "OneCycle" else None
    recipe = _RECIPES[kind](settings, kind)
    if cycle is not None:
        settings.ignore(_PARAMS + "betas", "the scheduler sets the betas")
    elif kind != "SGD":
        recipe = functools.partial(recipe, betas=settings.get(_PARAMS + "betas"))
    settings.refuse_unread("optimizer.params", kind)
    if scheduler is not None:
        settings.refuse_unread("scheduler.params", scheduler)
    if settings.problems:
        return None
    return recipe if cycle is None else lambda lr: _with_cycling_betas(functools.partial(recipe, lr), cycle), rate


def scheduler_from(settings: Settings) -> Callable[[float], Schedule] | None:
    """For a config without an optimizer: a function from the rate of the script's optimizer to its schedule."""
    if (scheduler := _type_of(settings, "scheduler", SCHEDULERS)) is None:
        return None

    def schedule(lr: float) -> Schedule:
        return SCHEDULERS[scheduler](settings, lambda: lr)

    schedule(1.0)  # reads its keys, so that any problem is noted now
    if scheduler == "OneCycle" and cycled_betas(settings, has_betas=True) is not None:
        settings.refuse("scheduler.params.cycle_momentum", "needs an optimizer block: add one, or set it to false")
    settings.refuse_unread("scheduler.params", scheduler)
    return schedule


def _type_of(settings: Settings, block: str, names: Collection[str]) -> str | None:
    """Which of `names` the block's `type` is. None if it has no type, or one that is refused."""
    key = f"{block}.type"
    if (given := settings.get(key)) is None:
        if settings.within(block):
            settings.refuse(key, f"is missing, and {block}.params needs it")
        return None
    try:
        return kinds.choice(*names)(given)
    except kinds.Expected as wanted:
        settings.excuse(f"{block}.params")
        nearest = closest(given, names)
        guess = f" Did you mean {nearest}?" if nearest else ""
        settings.refuse(key, f"is {given}, which is not supported: only {wanted} is.{guess} {_PASS_YOUR_OWN}")
        return None


def _adam(settings: Settings, kind: str) -> Callable[..., Transform]:
    settings.ignore(_PARAMS + "adam_w_mode", "the type AdamW always decouples its decay")
    is_decoupled = kind == "AdamW" or settings.get(_PARAMS + "adam_w_mode")
    default_decay = 1e-2 if settings.get(_PARAMS + "torch_adam") and is_decoupled else 0.0
    decay = settings.get(_PARAMS + "weight_decay", default_decay)
    recipe = recipes.adamw if is_decoupled else recipes.adam
    return functools.partial(recipe, eps=settings.get(_PARAMS + "eps"), weight_decay=decay)


def _lion(settings: Settings, kind: str) -> Callable[..., Transform]:
    return functools.partial(recipes.lion, weight_decay=settings.get(_PARAMS + "weight_decay"))


def _sgd(settings: Settings, kind: str) -> Callable[..., Transform]:
    options = {name: settings.get(_PARAMS + name) for name in ("momentum", "nesterov", "weight_decay")}
    if options["nesterov"] and not options["momentum"]:
        settings.refuse(_PARAMS + "nesterov", "needs a momentum above 0")
    return functools.partial(recipes.sgd, **options)


_RECIPES = {"Adam": _adam, "AdamW": _adam, "Lion": _lion, "SGD": _sgd}


def _with_cycling_betas(recipe: Callable[..., Transform], betas: Callable[[int], tuple[float, float]]) -> Transform:
    """The optimizer that `recipe` makes, with betas that follow a schedule, as under OneCycle."""

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        count = (state if isinstance(state, AdamState) else state[-1]).count  # a chain ends with its schedule
        return recipe(betas=betas(count)).update(grads, state, params)

    return Trusted(recipe().init, update)
