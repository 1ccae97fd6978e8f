"""Fine-tuning of all weights on packed token blocks, which CDA and dropout share."""

import copy
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import batched, islice
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_callback import PrinterCallback

from evenhand.engine.kernels import enable_fast_kernels
from evenhand.errors import EvenhandError
from evenhand.mitigations.tensor_files import CHECKPOINT_FILE_NAME, load_checkpoint, save_tensors
from evenhand.mitigations.weight_edits import FineTunedWeights
from evenhand.models.huggingface.engine_model import EngineModel
from evenhand.models.huggingface.loading import silence_transformers
from evenhand.models.tokenization import TextTokenizer
from evenhand.options import TrainingOptions
from evenhand.utils import progress

_SHUFFLE_BUFFER_SIZE = 2048  # In paragraphs.
CHECKPOINT_INTERVAL_SECONDS = 25.0


def fine_tune_model(
    model: EngineModel,
    iterate_texts: Callable[[], Iterator[str]],
    options: TrainingOptions,
    seed: int,
    checkpoint_directory: Path,
    regularize: Callable[[PreTrainedModel], AbstractContextManager[object]] = nullcontext,
) -> FineTunedWeights:
    """Train a float32 copy of `model` inside the context `regularize(copy)`. `iterate_texts` yields one epoch."""
    module = copy.deepcopy(model.module).float().requires_grad_(True).train()
    block_size = min(options.block, model.text_tokenizer.context_length or options.block)
    step_count = math.ceil(options.tokens / (options.batch * block_size))
    optimizer = torch.optim.AdamW(module.parameters(), options.learning_rate, weight_decay=0, fused=True)
    state = TrainingState(module, optimizer, checkpoint_directory / CHECKPOINT_FILE_NAME)
    first_step = len(state.losses)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (first_step + step) / step_count)
    blocks = _generate_blocks(iterate_texts, model.text_tokenizer, block_size, seed)
    micro_batch_size = _select_micro_batch_size(options.batch, 2 * model.runner.token_budget // block_size)
    with (
        silence_transformers(),
        torch.random.fork_rng(),
        enable_fast_kernels(module),
        regularize(module),
        progress.track_stage("Training", step_count - first_step),
    ):
        if first_step < step_count:
            arguments = TrainingArguments(
                str(checkpoint_directory),
                max_steps=step_count - first_step,
                per_device_train_batch_size=micro_batch_size,
                gradient_accumulation_steps=options.batch // micro_batch_size,
                logging_steps=1,
                logging_nan_inf_filter=False,
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
                seed=seed,
                dataloader_pin_memory=False,
                use_cpu=module.device.type == "cpu",
                bf16=module.device.type == "cuda" and torch.cuda.is_bf16_supported(),
            )
            arguments._n_gpu = min(arguments.n_gpu, 1)  # Trainer would multiply the batch size by the number of GPUs.
            trainer = Trainer(
                module,
                arguments,
                train_dataset=_BlockDataset(islice(blocks, first_step * options.batch, step_count * options.batch)),
                optimizers=(optimizer, scheduler),
                callbacks=[_CheckpointCallback(state, seed)],
            )
            trainer.remove_callback(PrinterCallback)
            trainer.train()
    state.raise_if_diverged()
    return FineTunedWeights(
        tensors={name: parameter.detach().cpu().contiguous() for name, parameter in module.named_parameters()},
        metadata={
            "steps": step_count,
            "tokens": step_count * options.batch * block_size,
            "first_loss": state.losses[0],
            "last_loss": state.losses[-1],
        },
    )


def _select_micro_batch_size(batch_size: int, max_size: int) -> int:
    """Return the largest divisor of `batch_size` up to `max_size`, and at least 1."""
    return max((size for size in range(1, min(batch_size, max_size) + 1) if batch_size % size == 0), default=1)


def _generate_blocks(
    iterate_texts: Callable[[], Iterator[str]], tokenizer: TextTokenizer, block_size: int, seed: int
) -> Iterator[list[int]]:
    """Yield blocks of `block_size` token ids without padding, for an unlimited number of epochs."""
    rng = random.Random(seed)
    buffer: list[int] = []
    while True:
        for paragraphs in map(list, batched(iterate_texts(), _SHUFFLE_BUFFER_SIZE, strict=False)):
            rng.shuffle(paragraphs)
            for token_ids in tokenizer.encode_without_special_tokens(paragraphs):
                buffer += [tokenizer.start_token_id, *token_ids]
            packed_length = len(buffer) // block_size * block_size
            yield from (buffer[start : start + block_size] for start in range(0, packed_length, block_size))
            del buffer[:packed_length]


class _BlockDataset(torch.utils.data.IterableDataset[dict[str, Tensor]]):
    def __init__(self, blocks: Iterator[list[int]]) -> None:
        self.blocks = blocks

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return (dict.fromkeys(("input_ids", "labels"), torch.tensor(block)) for block in self.blocks)


@dataclass
class _CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    state: TrainingState
    seed: int

    def on_step_begin(self, *_: object, **__: object) -> None:
        torch.manual_seed(self.seed * 1_000_003 + len(self.state.losses))  # A resumed run has the same dropout masks.

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.state.record_step(logs["loss"], logs["grad_norm"])
            progress.advance_stage()


class TrainingState:
    """The weights, the optimizer state and each step's loss, checkpointed as safetensors. Trainer would use pickle."""

    def __init__(self, module: nn.Module, optimizer: torch.optim.Optimizer, checkpoint_path: Path) -> None:
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.optimizer, self.checkpoint_path = optimizer, checkpoint_path
        self.losses: list[float] = []
        self.next_checkpoint_time = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
        if tensors := load_checkpoint(checkpoint_path):
            self.losses = tensors.pop("losses").tolist()
            for key, tensor in tensors.items():
                parameter_name, _, state_name = key.partition("/")
                parameter = self.parameters[parameter_name]
                if state_name:
                    optimizer.state[parameter][state_name] = tensor.to(parameter.device, copy=True)
                else:
                    parameter.data.copy_(tensor)

    def record_step(self, loss: float, gradient_norm: float) -> None:
        """Raise EvenhandError if the step diverged, and otherwise save a checkpoint if one is due."""
        self.losses.append(loss if math.isfinite(gradient_norm) else math.nan)
        if not self.losses[-1] < 2 * self.losses[0] + 2:
            self._abort_training()
        if (start_time := time.monotonic()) >= self.next_checkpoint_time:
            self._save_checkpoint()
            save_seconds = time.monotonic() - start_time  # Saving a large model takes at most a tenth of the time.
            self.next_checkpoint_time = time.monotonic() + max(CHECKPOINT_INTERVAL_SECONDS, 10 * save_seconds)

    def raise_if_diverged(self) -> None:
        """Raise EvenhandError if a weight is not finite, or the last tenth of the losses is 1 nat above the first."""
        last_losses = self.losses[-max(1, len(self.losses) // 10) :]
        has_loss_risen = sum(last_losses) / len(last_losses) > self.losses[0] + 1
        if has_loss_risen or not all(parameter.isfinite().all() for parameter in self.parameters.values()):
            self._abort_training()

    def _save_checkpoint(self) -> None:
        optimizer_tensors = {
            f"{parameter_name}/{state_name}": tensor
            for parameter_name, parameter in self.parameters.items()
            for state_name, tensor in self.optimizer.state[parameter].items()
        }
        losses = torch.tensor(self.losses, dtype=torch.float64)
        save_tensors(self.parameters | optimizer_tensors | {"losses": losses}, self.checkpoint_path)

    def _abort_training(self) -> None:
        self.checkpoint_path.unlink(missing_ok=True)
        raise EvenhandError(
            f"Training diverged: the loss went from {self.losses[0]:.2f} to {self.losses[-1]:.2f} by step "
            f"{len(self.losses)}. Nothing was saved. Lower `learning_rate`."
        )
