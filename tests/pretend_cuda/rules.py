"""CUDA's rules for an operation: which inputs it rejects, whether it synchronises, and its kernel launch count."""

import weakref

import torch

# These operations copy a value to the host, either as their result or to determine its size.
SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nms",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
INDEXING_OPERATIONS = {"index", "index_put", "index_put_", "_index_put_impl_"}
COPY_OPERATIONS = {"copy_", "_to_copy"}
ALLOCATION_OPERATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}

pinned_storages = weakref.WeakSet()


def is_pinned(tensor):
    return tensor.untyped_storage() in pinned_storages


def check_devices(name, host_tensors):
    """Reject `host_tensors` that are not scalars, unless the operation `name` is a copy or an indexing operation."""
    if name not in COPY_OPERATIONS | INDEXING_OPERATIONS and any(tensor.dim() for tensor in host_tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")


def check_dtypes(name, tensors):
    """Reject mixed dtypes in layer normalisation. The other CPU kernels already reject the same mixtures as CUDA."""
    if name == "native_layer_norm" and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(f"{name} expected one dtype, but found {[tensor.dtype for tensor in tensors]}")


def needs_synchronization(name, args, kwargs, host_tensors):
    if name in INDEXING_OPERATIONS:  # a boolean mask is converted to indices, whose count the host must read
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool for index in indices) or any(tensor.dim() for tensor in host_tensors)
    if name in COPY_OPERATIONS and host_tensors:
        non_blocking = kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,))
        return not (non_blocking and is_pinned(host_tensors[0]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in SYNCHRONIZING_OPERATIONS


def count_kernel_launches(operation, name, args):
    if operation.is_view or name in ALLOCATION_OPERATIONS or torch.Tag.inplace_view in operation.tags:
        return 0
    if name.startswith("_foreach_") and not _can_fuse_foreach(name, args):
        return len(args[0])
    return 1


def _can_fuse_foreach(name, args):
    """Return whether the tensor lists in `args` match in dtype and layout, which CUDA needs for a single launch."""
    lists = [arg for arg in args if isinstance(arg, list) and isinstance(arg[0], torch.Tensor)]
    dtype_sets = [{tensor.dtype for tensor in tensors} for tensors in lists]
    if name != "_foreach_copy_":  # the only operation whose lists may differ in dtype
        dtype_sets = [set().union(*dtype_sets)]
    layouts_match = all(len(set(map(_get_memory_layout, tensors))) == 1 for tensors in zip(*lists, strict=True))
    return layouts_match and all(len(dtypes) == 1 for dtypes in dtype_sets)


def _get_memory_layout(tensor):
    return tensor.shape, tensor.is_contiguous() or tensor.stride()
