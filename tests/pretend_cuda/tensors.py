"""Tensors that report cuda:0. Autocast and autograd treat them as CUDA tensors, and the CPU does the arithmetic."""

from unittest import mock

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from tests.pretend_cuda import ledger, rules

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
COMPOSITE_DISPATCH_KEY = torch._C.DispatchKey.CompositeImplicitAutograd
aten = torch.ops.aten


class FakeCudaTensor(torch.Tensor):
    # The autograd engine queries the driver for a CUDA gradient's stream, so tensors report cpu while it runs.
    is_in_backward = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        with torch.inference_mode(cpu_tensor.is_inference()):
            layout = cpu_tensor.shape, cpu_tensor.stride(), cpu_tensor.storage_offset()
            self = cls._make_wrapper_subclass(cls, *layout, dtype=cpu_tensor.dtype, device=GPU, dispatch_device=True)
        self.cpu_tensor = cpu_tensor
        return self

    def __repr__(self):
        return f"FakeCudaTensor({self.cpu_tensor})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


class FakeCudaDispatchMode(TorchDispatchMode):
    """Intercepts the operations that have no `FakeCudaTensor` input, because they may create one."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _dispatch_operation(operation, args, kwargs or {})


def _dispatch_operation(operation, args, kwargs):
    if operation is torch.ops.prim.device.default:
        return CPU if FakeCudaTensor.is_in_backward else GPU
    # In inference mode, torch does not decompose a composite operation before dispatching it.
    if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), COMPOSITE_DISPATCH_KEY):
        with FakeCudaDispatchMode():
            return operation._op_dk(COMPOSITE_DISPATCH_KEY, *args, **kwargs)

    tensors = _collect_tensors([*args, *kwargs.values()])
    is_input_on_device = any(isinstance(tensor, FakeCudaTensor) for tensor in tensors)
    is_output_on_device = is_input_on_device
    if (device := kwargs.get("device")) is not None:
        is_output_on_device = device.type == "cuda" or FakeCudaTensor.is_in_backward
    if is_input_on_device or is_output_on_device:
        return _run_on_device(operation, args, kwargs, tensors, is_output_on_device)
    return _run_on_host(operation, args, kwargs)


def _run_on_host(operation, args, kwargs):
    if not kwargs.get("pin_memory"):
        return operation(*args, **kwargs)
    result = operation(*args, **kwargs | {"pin_memory": False})
    rules.pinned_storages.add(result.untyped_storage())
    return result


def _run_on_device(operation, args, kwargs, tensors, is_output_on_device):
    name = operation.overloadpacket.__name__
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, FakeCudaTensor)]
    # Apart from copies, an operation with a `device` argument reads only the shape of its input tensors.
    if "device" not in kwargs or name in rules.COPY_OPERATIONS:
        rules.check_devices(name, host_tensors)
    rules.check_dtypes(name, tensors)
    if rules.needs_synchronization(name, args, kwargs, host_tensors) or (
        name == "_to_copy" and not is_output_on_device
    ):
        ledger.check_sync_allowed(name)
    if count := rules.count_kernel_launches(operation, name, args):
        ledger.launch_counts[name] += count

    cpu_kwargs = {key: _unwrap_tensors(value) for key, value in kwargs.items()}
    result = _compute_on_cpu(operation, _unwrap_tensors(args), cpu_kwargs)
    if torch.Tag.inplace_view in operation.tags:
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    if operation._schema.is_mutable and any(result is _unwrap_tensors(tensor) for tensor in tensors):
        return kwargs.get("out", args[0])
    return _wrap_tensors(result) if is_output_on_device else result


def _compute_on_cpu(operation, args, kwargs):
    """Run `operation` on the CPU, emulating the variants that only CUDA implements."""
    if operation in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return operation(args[0].float(), args[1], False)
    if operation in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return operation(*args[:3], args[0].dtype).to(args[3])
    if operation is aten._efficientzerotensor.default:  # its result has no storage
        return aten.zeros(*args, **kwargs)
    return operation(*args, **kwargs)


def _collect_tensors(values):
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if isinstance(item, torch.Tensor)]


def _unwrap_tensors(value):
    if isinstance(value, list | tuple):
        return [_unwrap_tensors(item) for item in value]
    if isinstance(value, torch.device):
        return CPU
    return value.cpu_tensor if isinstance(value, FakeCudaTensor) else value


def _wrap_tensors(value):
    if isinstance(value, list | tuple):
        return type(value)(_wrap_tensors(item) for item in value)
    return FakeCudaTensor(value) if isinstance(value, torch.Tensor) else value


def install_fake_tensors():
    run_engine = torch.autograd._engine_run_backward

    def run_backward(outputs, *args, **kwargs):
        with mock.patch.object(FakeCudaTensor, "is_in_backward", isinstance(outputs[0], FakeCudaTensor)):
            return run_engine(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = run_backward
    torch.autograd.set_multithreading_enabled(False)
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then dispatches a copy
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class in place
    torch.Tensor.pin_memory = lambda self: torch.empty_like(self, pin_memory=True).copy_(self)
    torch.Tensor.is_pinned = rules.is_pinned
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(FakeCudaTensor)
    FakeCudaDispatchMode().__enter__()
