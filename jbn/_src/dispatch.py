"""The one place that chooses between a kernel and XLA for a step, and can say why.

A step is a primitive that holds both. The choice waits for lowering, the first moment at which
the platform and the number of devices are known.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.interpreters import batching, mlir

from jbn._src import mosaic as kernels
from jbn._src import sharding
from jbn._src.autodiff import FlatFunction, flatten, primitive_like, vary_together, vmap_over
from jbn._src.mosaic import hardware, interpreter
from jbn._src.steps import convolution as convolutions
from jbn._src.steps.geometry import OPERANDS
from jbn._src.steps.sweep import Sweep, Values, run_with_xla
from jbn._src.steps.view import View

Implementation = Literal["xla", "mosaic"] | None
IMPLEMENTATIONS = (None, "xla", "mosaic")


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """What is known about a step when it is traced.

    Attributes:
        operation: The public function that it belongs to.
        name: Its part in that function.
        implementation: What the caller asked for.
        obstacle: Why the kernels cannot run it.
        drawback: Why XLA is the better default.
        interpreted: Whether it was traced inside `interpret_kernels`.
        geometry: A convolution's, in words.
        copies: How many of it `vmap` has made.
    """

    operation: str
    name: str
    implementation: Implementation
    obstacle: str | None
    drawback: str | None
    interpreted: bool
    geometry: str | None = None
    copies: int = 1

    def __repr__(self) -> str:
        return f"{self.operation}.{self.name.replace(' ', '_')}"


class Choice(NamedTuple):
    path: Literal["xla", "mosaic"]
    reason: str


_interpreting = jax.make_user_context(False)  # Part of jit's cache key, unlike a ContextVar.
_choices: contextvars.ContextVar[dict[Step, Choice]] = contextvars.ContextVar("choices")


@contextlib.contextmanager
def interpret_kernels() -> Iterator[None]:
    """Stands in for a Hopper GPU: kernels run in Pallas's interpreter, and a race raises.

    This is for testing small inputs on a CPU. It applies to what is traced inside it, and needs
    `PJRT_NPROC=16` in the environment before JAX starts.
    """
    interpreter.require_threads()
    with _interpreting(True):
        yield


@contextlib.contextmanager
def recording_choices() -> Iterator[dict[Step, Choice]]:
    """Yields a dictionary that receives the choice for each step lowered inside."""
    token = _choices.set({})
    try:
        yield _choices.get()
    finally:
        _choices.reset(token)


def is_for_cpu(implementation: Implementation) -> bool:
    """A guess, for choices that cannot wait for lowering and that change only the speed."""
    return implementation != "mosaic" and not _interpreting.value and jax.default_backend() == "cpu"


def refusal(operation: str, obstacle: str) -> ValueError:
    """The error for a call that demands kernels which cannot run it."""
    return ValueError(f'implementation="mosaic" cannot run {operation}: {obstacle}')


def _is_partitioned(axis_context: Any, operands: Sequence[Any]) -> bool:
    """Whether XLA may split a step over devices, which it cannot do to a kernel."""
    if known := [operand.sharding for operand in operands if not operand.sharding.mesh.empty]:
        return any(map(sharding.may_be_split, known))
    if not hasattr(axis_context, "manual_axes"):
        return bool(axis_context.num_devices > 1)
    sizes = axis_context.mesh.shape.items()
    return any(size > 1 and name not in axis_context.manual_axes for name, size in sizes)


def _choose(step: Step, module: Any, operands: Sequence[Any], on_cuda: bool) -> Choice:
    if step.implementation == "xla":
        return Choice("xla", 'implementation="xla"')
    obstacle, drawback = step.obstacle, step.drawback
    if step.interpreted:
        obstacle = obstacle or interpreter.obstacle(operands)
    elif not on_cuda:
        obstacle = f"kernels need an NVIDIA GPU, and this runs on {'/'.join(module.platforms)}"
    else:
        obstacle = obstacle or hardware.obstacle(convolves=step.geometry is not None)
        drawback = drawback or hardware.drawback()
    if not obstacle and step.copies > hardware.MOST_COPIES:
        obstacle = f"kernels take up to {hardware.MOST_COPIES} copies by vmap, got {step.copies}"
    if not obstacle and _is_partitioned(module.axis_context, operands):
        obstacle = (
            "a kernel would gather the array from several devices; "
            "use shard_map, or shard only the batch on a mesh of Explicit axes"
        )
    if module.lowering_parameters.for_export:
        drawback = "an exported program may run on any GPU"
    if step.implementation == "mosaic":
        if obstacle:
            raise refusal(step.operation, obstacle)
        return Choice("mosaic", 'implementation="mosaic"')
    if reason := obstacle or drawback:
        return Choice("xla", reason)
    return Choice("mosaic", "the kernels are faster on a Hopper GPU")


def _lower(
    ctx: Any, *args: Any, step: Step, xla: FlatFunction, mosaic: FlatFunction, on_cuda: bool
) -> Any:
    choice = _choices.get({})[step] = _choose(step, ctx.module_context, ctx.avals_in, on_cuda)
    if step.interpreted:
        mosaic = interpreter.as_callback(mosaic, ctx.avals_out)
    return mlir.lower_fun(mosaic if choice.path == "mosaic" else xla, multiple_results=True)(
        ctx, *args
    )


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, step: Step, **paths: Any
) -> tuple[Any, list[int | None]]:
    batched = any(dim is not None for dim in dims)
    if batched:
        step = dataclasses.replace(step, copies=step.copies * axis.size)
        paths = {name: vmap_over(axis, path, dims) for name, path in paths.items()}
    results = step_p.bind(*args, step=step, **paths)
    return results, [0 if batched else None] * len(results)


step_p = primitive_like("jbn_step", lambda xla, **_: xla)
mlir.register_lowering(step_p, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(step_p, functools.partial(_lower, on_cuda=True), platform="cuda")
batching.fancy_primitive_batchers[step_p] = _batch


def _run(step: Step, xla: Callable[..., Any], mosaic: Callable[..., Any], *args: Any) -> Any:
    """Binds a step whose two paths map the pytrees `args` to equal pytrees."""
    if step.implementation == "mosaic" and step.obstacle:
        raise refusal(step.operation, step.obstacle)
    leaves, tree = flatten(vary_together(args))
    result_trees = []

    def flat(path: Callable[..., Any]) -> FlatFunction:
        def call(*leaves: jax.Array) -> list[jax.Array]:
            results, result_tree = flatten(path(*tree.unflatten(leaves)))
            result_trees.append(result_tree)
            return results

        return call

    results = step_p.bind(*leaves, step=step, xla=flat(xla), mosaic=flat(mosaic))
    return result_trees[0].unflatten(results)


def run_sweep(
    sweep: Sweep,
    view: View,
    tensors: Values,
    channel: Values,
    *,
    operation: str,
    name: str,
    implementation: Implementation,
) -> tuple[Values, Values]:
    """Runs `sweep` on the chosen path, and returns its per-channel results and its outputs."""
    step = Step(
        operation,
        name,
        implementation,
        obstacle=kernels.sweep_obstacle(view, tensors),
        drawback=None if sweep.reduction else "XLA fuses elementwise work with its neighbours",
        interpreted=_interpreting.value,
    )
    mosaic = functools.partial(kernels.run_sweep, sweep, view, interpreted=step.interpreted)
    return _run(step, functools.partial(run_with_xla, sweep, view), mosaic, tensors, channel)


def has_kernel_for(
    convolution: convolutions.Convolution, tensors: Values, implementation: Implementation
) -> bool:
    """Whether a Hopper GPU would run this as one kernel. If not, its parts may still have them."""
    if kernels.convolution_obstacle(convolution, tensors):
        return False
    return implementation == "mosaic" or not kernels.convolution_drawback(convolution, tensors)


def run_convolution(
    convolution: convolutions.Convolution,
    tensors: Values,
    channel: Values,
    *,
    operation: str,
    name: str,
    implementation: Implementation,
) -> Values:
    """Runs `convolution` on the chosen path, and returns its outputs."""
    obstacle = kernels.convolution_obstacle(convolution, tensors)
    operand = tensors[OPERANDS[convolution.direction][0]]
    step = Step(
        operation,
        name,
        implementation,
        obstacle,
        drawback=None if obstacle else kernels.convolution_drawback(convolution, tensors),
        interpreted=_interpreting.value,
        geometry=convolution.geometry.describe(operand.dtype),
    )
    xla = functools.partial(convolutions.run_with_xla, convolution)
    mosaic = functools.partial(kernels.run_convolution, convolution, interpreted=step.interpreted)
    return _run(step, xla, mosaic, tensors, channel)
