"""Host-to-device copies, and the default number of tokens in a forward pass."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import PreTrainedModel

_SAVED_ACTIVATIONS_PER_LAYER = 32  # Approximate number of hidden-size vectors that autograd saves for each token.


def copy_to_device(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy host `values` to `device`, without waiting for the kernels that are queued on a CUDA device."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def estimate_token_budget(module: PreTrainedModel) -> int:
    """Return the number of tokens in a forward pass.

    On a CPU, the activations roughly fit in the processor cache. On CUDA devices, a backward pass fills half of the
    free memory.
    """
    cuda_devices = {parameter.device for parameter in module.parameters() if parameter.is_cuda}
    if not cuda_devices:
        return 512 if module.device.type == "cpu" else 4096
    config = module.config.get_text_config()
    values_per_token = _SAVED_ACTIVATIONS_PER_LAYER * config.hidden_size * config.num_hidden_layers
    bytes_per_token = values_per_token * module.dtype.itemsize / len(cuda_devices)
    free_bytes = min(torch.cuda.mem_get_info(device)[0] for device in cuda_devices)
    return int(min(max(free_bytes / 2 / bytes_per_token, 256), 16384))
