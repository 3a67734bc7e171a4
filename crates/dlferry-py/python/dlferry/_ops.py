"""`custom_op`, which defines an operator in Python, and `run_op`, which runs a single operator.

The native module calls a kernel with a list of inputs and a dict of attributes. `_Signature`
adapts a user's function, which has ordinary parameters, to that calling convention.
"""

from __future__ import annotations

from ._errors import InvalidTypeError, InvalidValueError
from ._native import _CustomOp, _run_op

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from os import PathLike
    from typing import Any

_MAX_VERSION = 2**63 - 1


class CustomOp:
    """A function or class decorated with `custom_op`. Calling it calls the wrapped object."""

    __module__ = "dlferry"

    def __init__(
        self,
        function: Callable[..., Any],
        domain: str,
        name: str,
        native: _CustomOp,
        attributes: set[str],
    ) -> None:
        self.__wrapped__ = function
        self.__doc__ = function.__doc__
        self._domain = domain
        self._name = name
        self._native_op = native
        self._attributes = attributes

    def __call__(self, *arguments: Any, **attributes: Any) -> Any:
        """Call the decorated function or class directly, without ONNX Runtime.

        Args:
            *arguments: The positional arguments to pass.
            **attributes: The keyword arguments to pass.

        Returns:
            The function's result, or an instance of the class.
        """
        return self.__wrapped__(*arguments, **attributes)

    def __repr__(self) -> str:
        return f"<dlferry.CustomOp {self._domain}.{self._name}>"


def custom_op(
    *,
    domain: str,
    name: str | None = None,
    inputs: Sequence[str],
    outputs: Sequence[str],
    versions: range | None = None,
    infer: Callable[..., Any] | None = None,
    pure: bool = False,
    borrow: bool = False,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Define an operator from a function or class, for `Session(ops=...)` and `run_op`.

    The function receives a `Tensor` for each input, or None for an absent one, and returns an
    array, or a tuple of arrays for several outputs. Its keyword-only parameters are the attributes,
    and their annotations are checked. A class is instantiated from the attributes once per node,
    and the instance is then called. Concurrent runs may call it at the same time.

    Args:
        domain: The operator's domain.
        name: The operator's name. By default, the function's name.
        inputs: For each input a dtype, "string" or "any", followed by "?" if it is optional, "*"
            for any number, or "+" for at least one. "mixed+" allows different dtypes.
        outputs: The outputs, in the same form as `inputs`.
        versions: The opset versions of `domain` that the operator implements. By default, all.
        infer: A function that receives the input shapes and returns the output shapes.
        pure: Whether the operator may be constant-folded.
        borrow: By default the inputs are copies, which the function may retain. With True they are
            read-only views of ONNX Runtime's memory, which is freed after the call: retaining one
            fails the run, and reading it afterwards may crash.

    Returns:
        A decorator that creates a `CustomOp`.

    Raises:
        TypeError: `inputs` or `outputs` is a str instead of a list, or names an unknown dtype.
        ValueError: `versions` has a step other than 1, or a declaration has an invalid suffix.
    """
    if isinstance(inputs, str) or isinstance(outputs, str):
        raise InvalidTypeError(
            'inputs and outputs must be lists, such as ["float32"], got a str: '
            f"inputs={inputs!r}, outputs={outputs!r}"
        )
    if versions is not None and versions.step != 1:
        raise InvalidValueError(f"versions must have no gaps, got {versions}")
    version_range = (1, _MAX_VERSION) if versions is None else (versions.start, versions.stop - 1)
    signature = _Signature(list(inputs), list(outputs))

    def create_op(function: Callable[..., Any]) -> CustomOp:
        op_type = name or function.__name__
        kernel = signature.wrap_kernel(function)
        inference = None if infer is None else signature.wrap_inference(infer)
        declarations = (signature.inputs, signature.outputs)
        native = _CustomOp(
            (domain, op_type), declarations, version_range, pure, borrow, kernel, inference
        )
        attributes: set[str] = set()
        for _, attribute_names in filter(None, [kernel, inference]):
            attributes.update(attribute_names)
        return CustomOp(function, domain, op_type, native, attributes)

    return create_op


def _is_variadic(declaration: str) -> bool:
    return declaration.endswith(("*", "+"))


class _Signature:
    """Adapts a user's functions to the declared inputs and outputs."""

    def __init__(self, inputs: list[str], outputs: list[str]) -> None:
        self.inputs = inputs
        self.outputs = outputs
        self._fixed_input_count = sum(not _is_variadic(declaration) for declaration in inputs)
        self._has_variadic_output = any(map(_is_variadic, outputs))

    def wrap_kernel(self, function: Callable[..., Any]) -> tuple[Callable[..., Any], list[str]]:
        """Return a factory that creates a node's kernel from its attributes, and their names."""
        # Importing `inspect` takes longer than importing the whole package.
        from ._attributes import Parameters

        parameters = Parameters(function)

        def create_kernel(
            node_attributes: dict[str, Any],
        ) -> Callable[[list[Any], int], Sequence[Any]]:
            attributes = parameters.bind_attributes(node_attributes)
            call = function
            if isinstance(function, type):
                call = function(**attributes)
                attributes = {}

            def compute_outputs(inputs: list[Any], output_count: int) -> Sequence[Any]:
                results = self._to_result_list(call(*self._pad_inputs(inputs), **attributes))
                max_count = output_count if self._has_variadic_output else len(self.outputs)
                if not output_count <= len(results) <= max_count:
                    raise InvalidValueError(f"expected {max_count} results, but got {len(results)}")
                return results

            return compute_outputs

        return create_kernel, parameters.names

    def wrap_inference(self, function: Callable[..., Any]) -> tuple[Callable[..., Any], list[str]]:
        """Return a type-inference callback that wraps `function`, and the attributes it reads."""
        from ._attributes import Parameters

        parameters = Parameters(function)

        def infer_types(
            inputs: list[tuple[str, Any]], node_attributes: dict[str, Any]
        ) -> list[tuple[str | None, Any]]:
            shapes = function(
                *self._pad_inputs([shape for _, shape in inputs]),
                **parameters.bind_attributes(node_attributes),
            )
            # An output without a fixed dtype has the dtype of the last input without a fixed one.
            generic_dtype = None
            for index, (dtype, _) in enumerate(inputs):
                if not _get_declared_dtype(self.inputs, index):
                    generic_dtype = dtype
            return [
                (_get_declared_dtype(self.outputs, index) or generic_dtype, shape)
                for index, shape in enumerate(self._to_result_list(shapes))
            ]

        return infer_types, parameters.names

    def _pad_inputs(self, inputs: list[Any]) -> list[Any]:
        """Append None to `inputs` for each trailing optional input that the node omits."""
        return inputs + [None] * (self._fixed_input_count - len(inputs))

    def _to_result_list(self, results: Any) -> Sequence[Any]:
        if len(self.outputs) == 1 and not self._has_variadic_output:
            return [results]
        if not isinstance(results, tuple | list):
            raise InvalidTypeError(f"expected a tuple of results, but got {type(results).__name__}")
        return results


def _get_declared_dtype(declarations: list[str], index: int) -> str | None:
    """Return the declared dtype of the input or output at `index`, or None if it is not fixed."""
    name = declarations[min(index, len(declarations) - 1)].rstrip("?*+")
    return None if name in ("any", "mixed") else name


def run_op(
    op: str | CustomOp,
    /,
    *inputs: object,
    domain: str = "",
    opset: int | None = None,
    outputs: int | None = None,
    ops: Sequence[CustomOp | str | PathLike[str]] = (),
    attributes: Mapping[str, object] | None = None,
    **more_attributes: object,
) -> list[Any]:
    """Run a single operator without a model.

    The sessions of the last 128 distinct calls are cached.

    Args:
        op: The operator's name, or a `CustomOp`.
        *inputs: For each input an array, a list of arrays for a sequence, or None to omit it.
        domain: The operator's domain.
        opset: The domain's version. By default 25 for the standard domain, and otherwise 1.
        outputs: The number of outputs to compute. By default, as many as the operator requires.
        ops: Custom operators, as in `Session`.
        attributes: Attributes whose names conflict with this function's parameters.
        **more_attributes: Attributes: numbers, strings, lists of either, or arrays.

    Returns:
        A list of the outputs.

    Raises:
        RuntimeError: ONNX Runtime rejects the node, or fails to run it.
        TypeError: An input or attribute has an unsupported type.
        ValueError: `op` is a `CustomOp` that lacks one of the attributes.
    """
    all_attributes = {**(attributes or {}), **more_attributes}
    if isinstance(op, CustomOp):
        if unknown := all_attributes.keys() - op._attributes:
            raise InvalidValueError(
                f'{op._name} has no attribute "{min(unknown)}"; '
                f"its keyword-only parameters are {sorted(op._attributes)}"
            )
        # A str is passed through, so that the native module reports it as the invalid argument.
        ops = ops if isinstance(ops, str) else [op, *ops]
        domain = op._domain
        op = op._name
    return _run_op((domain, op), inputs, list(all_attributes.items()), opset, outputs, ops)
