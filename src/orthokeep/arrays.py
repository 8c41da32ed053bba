"""Arrays of numpy's and of torch's, for the code that must also run where torch is missing."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

Array = Any  # of either library. Code that takes one keeps to the array API standard.
Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]
Named = dict[str, NDArray[Any]]


def bfloat16() -> Any:
    """numpy knows it from then on. Some releases of ml_dtypes take half a second to import."""
    return import_module("ml_dtypes").bfloat16


def library_of(array: Array) -> Any:
    return array_namespace(array)


def cast(array: Array, dtype: Any) -> Array:
    """`dtype` is one of the array's own library, or the name of one."""
    xp = library_of(array)
    return xp.astype(array, getattr(xp, dtype) if isinstance(dtype, str) else dtype, copy=False)


def double(array: Array) -> Array:
    return cast(array, "float64")


def precision_of(array: Array) -> float:
    """The gap between 1 and the next number."""
    coarse = "bfloat16" in str(array.dtype)
    return 2**-7 if coarse else float(library_of(array).finfo(array.dtype).eps)


def zeros(like: Array, *shape: int) -> Array:
    """In its precision, and on its device."""
    return np.zeros(shape, like.dtype) if isinstance(like, np.ndarray) else like.new_zeros(shape)


def like(array: Array, values: Sequence[float]) -> Array:
    """These, in its precision and on its device."""
    return (
        np.array(values, array.dtype) if isinstance(array, np.ndarray) else array.new_tensor(values)
    )


def copied(array: Array) -> Array:
    """In row order, and apart from any larger array that it is a view of."""
    return (
        np.array(array, order="C") if isinstance(array, np.ndarray) else array.clone().contiguous()
    )


def with_zeros(values: Array, *added: int) -> Array:
    """Longer by so many in each of its last dimensions. torch 2.4's `pad` refuses an empty one."""
    more = [0] * (values.ndim - len(added)) + [*added]
    longer = zeros(values, *(a + b for a, b in zip(values.shape, more, strict=True)))
    longer[tuple(map(slice, values.shape))] = values
    return longer


def softmax(logits: Floats) -> Floats:
    """Of each row."""
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def to_numpy(array: Array) -> NDArray[Any]:
    """It shares the numbers of a tensor on the CPU."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    xp, tensor = library_of(array), array.detach().cpu()
    coarse = tensor.dtype == xp.bfloat16
    return tensor.view(xp.int16).numpy().view(bfloat16()) if coarse else tensor.numpy()


def to_torch(array: NDArray[Any]) -> "Tensor":
    """It shares the array's numbers."""
    import torch

    coarse = array.dtype.name == "bfloat16"
    tensor = torch.from_numpy(array.view(np.int16) if coarse else array)
    return tensor.view(torch.bfloat16) if coarse else tensor


def all_to_numpy(arrays: Mapping[str, Array]) -> Named:
    return {name: to_numpy(array) for name, array in arrays.items()}


def all_to_torch(arrays: Mapping[str, NDArray[Any]]) -> dict[str, "Tensor"]:
    return {name: to_torch(array) for name, array in arrays.items()}


def digest_of(weights: Mapping[str, Array]) -> bytes:
    """Their SHA-256."""
    digest = sha256()
    for tensor in weights.values():
        digest.update(to_numpy(tensor).tobytes())
    return digest.digest()
