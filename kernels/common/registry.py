"""Builds an op from a forward and a backward function.

An eager call runs them directly, since the dispatcher would take longer than a small kernel. `torch.compile` and other
tracers or dispatch modes get the same functions as a registered custom op.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

# Both are named tuples. Args starts with its differentiable tensors, and has a bool field `triton`.
Args = TypeVar("Args", bound=tuple[Any, ...])
Outputs = TypeVar("Outputs", bound=tuple[Any, ...])
BackendFunction = TypeVar("BackendFunction", bound=Callable[..., Any])
Grads = Sequence[Tensor | None]

_SCHEMA_TYPES = {
    Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "SymInt", float: "float", float | None: "float?",
    int | None: "SymInt?", str: "str", torch.dtype: "ScalarType", torch.dtype | None: "ScalarType?",
}  # fmt: skip


def select_backend(torch_function: BackendFunction, triton_name: str) -> BackendFunction:
    """A function that runs `torch_function` or, if its first argument's field `triton` is set, the Triton backend's.

    `triton_name` is "module.function" within the `triton_impl` beside the module of `torch_function`. It is imported at
    its first use, since Triton may be missing.
    """
    module_name, _, function_name = triton_name.rpartition(".")
    family = torch_function.__module__.rpartition(".")[0]
    load_module = cache(partial(import_module, f"{family}.triton_impl.{module_name}"))

    def run_backend(args: Any, *rest: Any) -> Any:
        return (getattr(load_module(), function_name) if args.triton else torch_function)(args, *rest)

    return cast(BackendFunction, run_backend)


def allocate_grads_like(inputs: Sequence[Tensor | None], needs: Sequence[bool]) -> Grads:
    """Uninitialized contiguous gradients of `inputs`, with None where `needs` is false."""
    return [x.new_empty(x.shape) if x is not None and need else None for x, need in zip(inputs, needs, strict=True)]


def _is_traced(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _find_first_grad(grads: Grads) -> Tensor | None:
    for grad in grads:
        if grad is not None:
            return grad
    return None


def _run_without_autocast(function: Callable[..., Any], args: Any, example: Any, *rest: Any) -> Any:
    if args.triton or not torch.is_autocast_enabled(example.device.type):
        return function(args, *rest)
    # Every dtype is already chosen.
    with torch.autocast(example.device.type, enabled=False):
        return function(args, *rest)


def _define_custom_op(
    name: str, parameters: list[str], outputs: int, implementation: Callable[..., Any], fake: Callable[..., Any]
) -> Any:
    def adapt_to_schema(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: function(*arguments)[0] if outputs == 1 else tuple(function(*arguments))

    schema = f"({', '.join(parameters)}) -> ({', '.join(['Tensor?'] * outputs)})"
    op = torch.library.custom_op(f"seqrec::{name}", adapt_to_schema(implementation), mutates_args=(), schema=schema)
    op.register_fake(adapt_to_schema(fake))
    return op


class Gradient(NamedTuple, Generic[Args, Outputs]):
    """How an op's first `outputs` results are differentiated by its first `inputs` tensors."""

    inputs: int
    outputs: int
    # (args, outputs, the outputs' gradients, which inputs need one) -> the inputs' gradients, None where not needed
    backward: Callable[[Args, Outputs, Grads, Sequence[bool]], Grads]
    empty: Callable[[Args, Outputs, Grads, Sequence[bool]], Grads]  # the same gradients, uninitialized
    unused: tuple[str, ...] = ()  # fields of the args or the outputs that reach `backward` as None
    # Outputs that differ between the backends. A checkpoint must not recompute them, as it might on the other one.
    private: tuple[str, ...] = ()


class Op(Generic[Args, Outputs]):
    """An op with autograd and `torch.compile` support. A call returns the differentiable outputs, or all if none is.

    `empty` allocates the outputs of `forward` without computing them.
    """

    def __init__(
        self,
        name: str,
        args: type[Args],
        outputs: type[Outputs],
        forward: Callable[[Args], Outputs],
        empty: Callable[[Args], Outputs],
        gradient: Gradient[Args, Outputs] | None = None,
    ) -> None:
        self.args_type = args
        self.outputs_type = outputs
        self.forward = forward
        self.gradient = gradient
        self.types = {field: _SCHEMA_TYPES[type_name] for field, type_name in args.__annotations__.items()}
        self.output_count = len(outputs.__annotations__)
        self.returned_count = self.output_count if gradient is None else gradient.outputs
        parameters = [f"{type_name} {field}" for field, type_name in self.types.items()]
        self.registered = _define_custom_op(
            name, parameters, self.output_count, lambda *x: self._run_forward(args(*x)), lambda *x: empty(args(*x))
        )
        if gradient is not None:
            self._define_backward(name, gradient)

    def __call__(self, args: Args) -> tuple[Any, ...]:
        if _is_traced(args[0]):
            outputs = self.registered(*args)
            return (outputs,) if self.output_count == 1 else outputs[: self.returned_count]
        if self.gradient is not None and torch.is_grad_enabled():
            return self.eager(args, *args[: self.gradient.inputs])
        return self._run_forward(args)[: self.returned_count]

    def _run_forward(self, args: Args) -> Outputs:
        return _run_without_autocast(self.forward, args, args[0])

    def _define_backward(self, name: str, gradient: Gradient[Args, Outputs]) -> None:
        # The backward pass's state is the arguments' fields, then the outputs'.
        types = self.types | {f"result_{field}": "Tensor" for field in self.outputs_type.__annotations__}
        fields = [*self.types, *self.outputs_type.__annotations__]
        arg_count = len(self.types)
        used = [
            (index, type_name) for index, type_name in enumerate(types.values()) if fields[index] not in gradient.unused
        ]
        saved_for_backward = [
            index for index, type_name in used if "Tensor" in type_name and fields[index] not in gradient.private
        ]
        stored_on_ctx = [index for index, _ in used if index not in saved_for_backward]

        def save_state(ctx: Any, state: tuple[Any, ...]) -> None:
            ctx.save_for_backward(*[state[index] for index in saved_for_backward])
            ctx.state = rest = [None] * len(state)
            for index in stored_on_ctx:
                rest[index] = state[index]
            ctx.set_materialize_grads(False)

        def call_with_state(function: Callable[..., Grads], needs: Sequence[bool], *arguments: Any) -> Grads:
            state = arguments[: len(fields)]
            grads = arguments[len(fields) :]
            args = self.args_type(*state[:arg_count])
            outputs = self.outputs_type(*state[arg_count:])
            return _run_without_autocast(function, args, _find_first_grad(grads), outputs, grads, needs)

        parameters = [
            f"{'Tensor?' if 'Tensor' in type_name else type_name} {field}" for field, type_name in types.items()
        ]
        parameters = ["bool[] needs", *parameters, *(f"Tensor? grad_{index}" for index in range(gradient.outputs))]
        implementation = partial(call_with_state, gradient.backward)
        fake = partial(call_with_state, gradient.empty)
        registered = _define_custom_op(f"{name}_backward", parameters, gradient.inputs, implementation, fake)

        def compute_grads(ctx: Any, needs: Sequence[bool], grads: Grads) -> Grads:
            grad = _find_first_grad(grads)
            if grad is None:
                return [None] * gradient.inputs
            state = ctx.state.copy()
            for index, tensor in zip(saved_for_backward, ctx.saved_tensors, strict=True):
                state[index] = tensor
            # The registered op has no gradient of its own, so a second derivative raises.
            if torch.is_grad_enabled() or _is_traced(grad):
                return registered(needs, *state, *grads)
            return _run_without_autocast(
                gradient.backward,
                self.args_type(*state[:arg_count]),
                grad,
                self.outputs_type(*state[arg_count:]),
                grads,
                needs,
            )

        class EagerFunction(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, args: Args, *_: Tensor | None) -> tuple[Any, ...]:
                outputs = self._run_forward(args)
                save_state(ctx, args + outputs)
                return outputs[: gradient.outputs]

            @staticmethod
            def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
                return None, *compute_grads(ctx, ctx.needs_input_grad[1:], grads)

        def save_registered_state(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            outputs = (output,) if self.output_count == 1 else output
            save_state(ctx, (*inputs, *outputs))
            ctx.mark_non_differentiable(*(x for x in outputs[gradient.outputs :] if x is not None))

        def compute_registered_grads(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
            input_grads = compute_grads(ctx, ctx.needs_input_grad[: gradient.inputs], grads[: gradient.outputs])
            return *input_grads, *[None] * (arg_count - gradient.inputs)

        # Bypasses `Function.apply`, which only handles the transforms that `_is_traced` has ruled out.
        self.eager = super(torch.autograd.Function, EagerFunction).apply
        self.registered.register_autograd(compute_registered_grads, setup_context=save_registered_state)
