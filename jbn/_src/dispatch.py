"""The one place that chooses between a kernel and XLA for a step, and can say why.

A step is bound as a primitive. The choice waits for lowering, the first moment at which the GPU and
the number of devices are known.
"""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax import lax
from jax.ad_checkpoint import Saveable
from jax.extend.core import Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jbn._src import checks, mosaic, sharding
from jbn._src.autodiff import flatten, jvp_of, new_primitive, vary_together
from jbn._src.mosaic import interpreter, lowering
from jbn._src.mosaic.modules import Job, standard_modes
from jbn._src.mosaic.program import Kernel, Mapped, Program, Step
from jbn._src.mosaic.target import (
    H100,
    HOPPER,
    INTERPRETER,
    Target,
    Unsupported,
    require,
    target_of,
)
from jbn._src.steps import partitioning
from jbn._src.steps.convolution import Convolution

Implementation = Literal["xla", "mosaic"] | None
_IMPLEMENTATIONS = (None, "xla", "mosaic")
_MOST_COPIES = 2**16 - 1  # vmap adds outer axes to a grid, and CUDA keeps those short.


def _initial_implementation() -> str | None:
    name = os.environ.get("JBN_IMPLEMENTATION") or None
    checks.one_of("JBN_IMPLEMENTATION", name, _IMPLEMENTATIONS)
    return name


# Unlike a ContextVar, these are part of jit's cache key.
_default = jax.make_user_context(_initial_implementation())
_assumed = jax.make_user_context(None)
_explaining = jax.make_user_context(False)


class Choice(NamedTuple):
    path: Literal["xla", "mosaic"]
    reason: str


_choices: contextvars.ContextVar[dict[Any, Choice]] = contextvars.ContextVar("choices")


class KernelWarning(RuntimeWarning):
    """A kernel could not be lowered, so XLA runs its step."""


def default_implementation(implementation: Implementation) -> Any:
    """A context in which every call and layer that names no `implementation` takes this one.

    It applies to what is traced inside it. The environment variable `JBN_IMPLEMENTATION` sets the
    default outside any such context.
    """
    checks.one_of("implementation", implementation, _IMPLEMENTATIONS)
    return _default(implementation)


def assuming(target: Target) -> Any:
    """A context in which steps are traced for this GPU, whichever one they are lowered for."""
    return _assumed(target)


@contextlib.contextmanager
def interpret_kernels() -> Iterator[None]:
    """Stands in for a Hopper GPU: kernels run in Pallas's interpreter, and a race raises.

    This is for testing small inputs on a CPU. It applies to what is traced inside it, and needs
    `PJRT_NPROC=16` in the environment before JAX starts.
    """
    interpreter.require_threads()
    with assuming(INTERPRETER):
        yield


@contextlib.contextmanager
def recording_choices() -> Iterator[dict[Any, Choice]]:
    """Yields the choice for each step traced and lowered inside, by its `Call` and its types."""
    token = _choices.set({})
    try:
        with _explaining(object()):  # A new key, so that no cached lowering hides a choice.
            yield _choices.get()
    finally:
        _choices.reset(token)


def is_for_cpu(implementation: Implementation) -> bool:
    """A guess, for choices that cannot wait for lowering and that change only the speed."""
    return implementation != "mosaic" and not _assumed.value and jax.default_backend() == "cpu"


def refusal(operation: str, reason: object) -> ValueError:
    """The error for a call that demands kernels which cannot run it."""
    return ValueError(f'implementation="mosaic" cannot run {operation}: {reason}')


@dataclasses.dataclass(frozen=True)
class Caller:
    """The public function that steps belong to, and what its caller asked for."""

    operation: str
    implementation: Implementation

    @classmethod
    def of(cls, operation: str, implementation: Implementation) -> "Caller":
        """From a call's `implementation` argument, or else the default."""
        checks.one_of("implementation", implementation, _IMPLEMENTATIONS)
        return cls(operation, implementation or _default.value)

    def has_kernel_for(self, step: Step, operands: Any) -> bool:
        """Whether a Hopper GPU would run `step` as one kernel. If not, its parts may still be."""
        if self.implementation == "xla":
            return False
        try:
            plan = mosaic.plan(step, operands, _assumed.value or H100)
        except (Unsupported, ImportError, AttributeError):  # Lowering reports the last two.
            return False
        return self.implementation == "mosaic" or not plan.slower

    def run(self, name: str, step: Step, operands: Any) -> Any:
        """The results of `step`, on the chosen path. `name` is its part in the operation."""
        operands = vary_together(operands)
        if self.implementation == "xla" and not _explaining.value:
            if not isinstance(step, Convolution):
                return step.run_with_xla(operands)
            if not partitioning.needs_guard(operands):
                return dataclasses.replace(step, guarded=False).run_with_xla(operands)
        leaves, structure = flatten(operands)
        types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        call = Call(self, name, Program(step, structure, types), _assumed.value)
        if self.implementation == "mosaic":  # Most refusals need not wait for lowering.
            try:
                mosaic.plan(step, call.program.operands, call.assumed or H100)
            except Unsupported as reason:
                raise refusal(self.operation, reason) from None
        results = step_p.bind(*leaves, call=call)
        return _traced(call.program, tuple(map(jax.typeof, leaves)))[1].unflatten(results)


@dataclasses.dataclass(frozen=True)
class Call:
    """What is known about a step when it is traced."""

    caller: Caller
    name: str
    program: Program
    assumed: Target | None
    is_differentiated: bool = False

    def __repr__(self) -> str:
        return f"{self.caller.operation}.{self.name.replace(' ', '_')}"


@functools.lru_cache(maxsize=4096)
def _traced(program: Program, avals: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """The types of a step's results, and their structure."""
    run = program.bound(program.step.run_with_xla)
    jaxpr, results = jax.make_jaxpr(run, return_shape=True)(*avals)
    return jaxpr.out_avals, jax.tree.structure(results)


_recent: collections.deque[tuple[Call, tuple[Any, ...]]] = collections.deque(maxlen=1024)


def _result_types(*avals: Any, call: Call) -> list[Any]:
    _recent.append((call, avals))
    return _traced(call.program, avals)[0]


def _is_partitioned(axis_context: Any, operands: Sequence[Any]) -> bool:
    """Whether XLA may split a step over devices, which it cannot do to a kernel."""
    if known := [operand.sharding for operand in operands if not operand.sharding.mesh.empty]:
        return any(map(sharding.may_be_split, known))
    if not hasattr(axis_context, "manual_axes"):
        return bool(axis_context.num_devices > 1)
    sizes = axis_context.mesh.shape.items()
    return any(size > 1 and name not in axis_context.manual_axes for name, size in sizes)


def _target(call: Call, module: Any, on_cuda: bool) -> Target:
    if call.assumed and (on_cuda or call.assumed.interpreted):
        return call.assumed
    require(on_cuda, f"kernels need an NVIDIA GPU, and this runs on {'/'.join(module.platforms)}")
    is_asked = call.caller.implementation == "mosaic"
    if module.lowering_parameters.for_export:
        require(is_asked, "an exported program may run on any GPU")
        return H100
    target = target_of(module.backend)
    require(
        target or is_asked or _explaining.value, "it is not known which GPU this is lowered for"
    )
    return target or H100


def _kernel(call: Call, target: Target) -> Kernel:
    program = call.program
    kernel, slower = mosaic.plan(program.step, program.operands, target)
    require(
        program.copies <= _MOST_COPIES,
        f"kernels take up to {_MOST_COPIES} copies by vmap, got {program.copies}",
    )
    require(not slower or call.caller.implementation == "mosaic", str(slower))
    return kernel


def _upcoming(target: Target) -> Iterator[Job]:
    """The kernels of the steps that were traced of late, which the same program likely holds."""
    while _recent and target.generation == HOPPER:
        with contextlib.suppress(Exception):  # A step's own lowering reports any.
            call, avals = _recent.popleft()
            if call.caller.implementation != "xla" and call.assumed in (None, target):
                with standard_modes(avals):  # It may have been traced in 64-bit mode.
                    job = Job.of(call.program, _kernel(call, target), avals)
                yield job


def _kernel_lowering(ctx: Any, call: Call, on_cuda: bool) -> Callable[..., Any]:
    """The rule that emits a step's kernels. Raises `Unsupported` if XLA is to run it."""
    program, module = call.program, ctx.module_context
    require(call.caller.implementation != "xla", 'implementation="xla"')
    require(not call.is_differentiated, "forward-mode and higher derivatives go through XLA")
    target = _target(call, module, on_cuda)
    kernel = _kernel(call, target)
    require(
        not _is_partitioned(module.axis_context, ctx.avals_in),
        "a kernel would gather the array from several devices; "
        "use shard_map, or shard only the batch on a mesh of Explicit axes",
    )
    if target.interpreted:
        run = interpreter.as_callback(program.flat(kernel), ctx.avals_out)
        return mlir.lower_fun(run, multiple_results=True)
    return lowering.rule(ctx, Job.of(program, kernel, ctx.avals_in), lambda: _upcoming(target))


def _lower(ctx: Any, *args: Any, call: Call, on_cuda: bool) -> Any:
    is_asked = call.caller.implementation == "mosaic" and not call.is_differentiated
    rule = mlir.lower_fun(call.program.with_xla, multiple_results=True)
    try:
        rule = _kernel_lowering(ctx, call, on_cuda)
        reason = 'implementation="mosaic"' if is_asked else "the kernels are faster on a Hopper GPU"
        choice = Choice("mosaic", reason)
    except Unsupported as reason:
        if is_asked:
            raise refusal(call.caller.operation, reason) from None
        choice = Choice("xla", str(reason))
    except Exception as error:  # Mosaic GPU's interface changes with every release of JAX.
        if is_asked:
            raise
        cause = "".join(str(error).strip().splitlines()[:1])
        choice = Choice("xla", f"the kernel failed to lower: {type(error).__name__}: {cause}")
        _warn_once(ctx.module_context)
    _choices.get({})[call, tuple(ctx.avals_in)] = choice
    return rule(ctx, *args)


def _warn_once(module: Any) -> None:
    if KernelWarning not in module.cached_primitive_lowerings:
        module.cached_primitive_lowerings[KernelWarning] = None
        warnings.warn(
            f"a jbn kernel failed to lower on jax {jax.__version__}, so XLA runs its step. The "
            "results are the same, but slower. jbn.explain gives the reason.",
            KernelWarning,
            stacklevel=1,
        )


def _batch(
    axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, call: Call
) -> tuple[Any, list[int | None]]:
    batched = any(dim is not None for dim in dims)
    if batched:
        maps = (*call.program.maps, Mapped(axis.size, axis.spmd_name, tuple(dims)))
        call = dataclasses.replace(call, program=dataclasses.replace(call.program, maps=maps))
    results = step_p.bind(*args, call=call)
    return results, [0 if batched else None] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: Call) -> tuple[Any, Any]:
    results, dots = jvp_of(call.program.with_xla, primals, tangents)
    if _explaining.value:
        results = step_p.bind(*primals, call=dataclasses.replace(call, is_differentiated=True))
    return results, dots


def _checkpoint(
    policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], equation: Any
) -> tuple[Any, ...]:
    """Shows a convolution step to `jax.checkpoint`'s policy as the convolution that it is."""
    step, count = equation.params["call"].program.step, len(equation.outvars)
    pairs = zip(equation.invars, at_hand, strict=True)
    missing = [
        operand for operand, is_at_hand in pairs if isinstance(operand, Var) and not is_at_hand
    ]
    if any(unknown):
        return None, equation, [True] * count, [True] * count, missing
    primitive, params = step_p, equation.params
    if isinstance(step, Convolution):
        primitive, params = lax.conv_general_dilated_p, step.geometry.lax_parameters
    answer = policy(primitive, *(operand.aval for operand in equation.invars), **params)
    if answer is True or answer is Saveable:
        return equation, None, [False] * count, [False] * count, []
    return equation, equation, [False] * count, [True] * count, missing


step_p = new_primitive("jbn_step")
step_p.def_abstract_eval(_result_types)
mlir.register_lowering(step_p, functools.partial(_lower, on_cuda=False))
mlir.register_lowering(step_p, functools.partial(_lower, on_cuda=True), platform="cuda")
batching.fancy_primitive_batchers[step_p] = _batch
ad.primitive_jvps[step_p] = _jvp
pe.partial_eval_jaxpr_custom_rules[step_p] = _checkpoint
