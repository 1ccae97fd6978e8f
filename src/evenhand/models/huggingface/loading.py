"""Safe loading of a transformers model: complete weights, no pickles, and remote code only on request."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypedDict, cast

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass
from transformers.utils import cached_file, has_file
from transformers.utils import logging as transformers_logging

from evenhand.engine.grad_mode import convert_inference_tensors, exit_inference_mode
from evenhand.engine.verification import build_probe_tokens, compute_logits
from evenhand.errors import EvenhandError, InputError, get_first_line
from evenhand.models import architectures
from evenhand.models.base import ModelInput
from evenhand.models.huggingface import adapters
from evenhand.models.huggingface.base import HuggingFaceModel
from evenhand.models.huggingface.causal import CausalModel
from evenhand.models.huggingface.checkpoints import find_directory, require_checkpoint, require_intact_files
from evenhand.models.huggingface.masked import MaskedModel
from evenhand.models.huggingface.placement import convert_module, resolve_placement
from evenhand.models.huggingface.seq2seq import Seq2SeqModel
from evenhand.models.huggingface.wrappers import is_peft_model, strip_execution_wrappers
from evenhand.models.quantization import require_backend
from evenhand.options import LocalModelOptions, TokenizerInput

_FILE_PATTERNS = ("*config.json", "*.index.json", "tokenizer.json", "vocab.json", "*.model", "*.safetensors")
_ORIGIN_ATTRIBUTES = ("name", "revision", "base_name", "checkpoint_directories", "load_options")


class HubOptions(TypedDict):
    revision: str | None
    trust_remote_code: bool


class Checkpoint(NamedTuple):
    name: str  # A hub id or a directory.
    revision: str | None
    trust_remote_code: bool

    @property
    def hub_options(self) -> HubOptions:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    @property
    def directory(self) -> Path | None:
        return find_directory(self.name, self.revision)

    @property
    def commit(self) -> str | None:
        """The hub commit that was loaded, which is the name of its snapshot directory."""
        directory = self.directory
        return directory.name if directory and not Path(self.name).exists() else None


@exit_inference_mode()
def load_huggingface_model(model: ModelInput, options: LocalModelOptions) -> HuggingFaceModel:
    """Load a checkpoint, wrap a transformers model, or rebuild a `HuggingFaceModel` with other options."""
    if isinstance(model, str | Path):
        checkpoint = Checkpoint(str(model), options.revision, options.trust_remote_code)
        module, base, tokenizer_source = _load_checkpoint(checkpoint, options)
    elif options.revision is not None:
        raise InputError(
            f"`revision={options.revision!r}` cannot be applied to a model that is loaded already. "
            "Pass its hub id instead, or omit `revision`."
        )
    else:
        module = convert_module(_extract_module(model), options.device, options.dtype)
        checkpoint = base = tokenizer_source = Checkpoint(module.name_or_path, None, options.trust_remote_code)
    default_tokenizer = model.tokenizer if isinstance(model, HuggingFaceModel) else None
    tokenizer = _resolve_tokenizer(
        default_tokenizer if options.tokenizer is None else options.tokenizer, tokenizer_source
    )
    if options.ffn is not None:
        architectures.set_ffn_projection(module, options.ffn)
    name = checkpoint.name or type(module).__name__
    _, model_class = _get_model_classes(name, module.config)
    with silence_transformers():
        if (engine_config := architectures.build_engine_config(module.config)).is_quantized:
            # A backend may rebuild its layers in the first forward pass, which must precede evenhand's patches.
            with torch.no_grad(), _translate_load_errors(checkpoint):
                compute_logits(module, build_probe_tokens(module, engine_config)[0])
        loaded_model = model_class(module, tokenizer, name, checkpoint.commit, options.token_budget)
    loaded_model.base_name = base.name or name
    loaded_model.checkpoint_directories = list(dict.fromkeys(filter(None, [base.directory, checkpoint.directory])))
    if isinstance(model, HuggingFaceModel):
        for attribute in _ORIGIN_ATTRIBUTES:
            setattr(loaded_model, attribute, copy.copy(getattr(model, attribute)))
    load_options: dict[str, str | bool | None] = {
        "revision": checkpoint.revision,
        "trust_remote_code": checkpoint.trust_remote_code,
        "dtype": str(options.dtype or "").removeprefix("torch."),
    }
    loaded_model.load_options |= {option: value for option, value in load_options.items() if value}
    return loaded_model


def _extract_module(model: ModelInput) -> PreTrainedModel:
    """Return the transformers model inside a caller's object. A PEFT model gives a merged copy."""
    module = model.module if isinstance(model, HuggingFaceModel) else strip_execution_wrappers(model)
    if not (is_peft_model(module) or isinstance(module, PreTrainedModel)):
        raise InputError(f"A model must be a hub id, a directory or a transformers model, got {type(model).__name__}.")
    if module.get_output_embeddings() is None:
        raise InputError(
            f"{type(module).__name__} has no language-model head. "
            "Load it with AutoModelForCausalLM or AutoModelForMaskedLM."
        )
    convert_inference_tensors(module)
    return adapters.merge_into_copy(module) if is_peft_model(module) else module


def _load_checkpoint(
    checkpoint: Checkpoint, options: LocalModelOptions
) -> tuple[PreTrainedModel, Checkpoint, Checkpoint]:
    """Return the module, the checkpoint of its base model, and the checkpoint that has its tokenizer."""
    name, revision, trust_remote_code = checkpoint
    require_checkpoint(name)
    with _translate_load_errors(checkpoint):
        if (base_reference := adapters.read_base_reference(name, revision)) is None:
            return _load_weights(checkpoint, options), checkpoint, checkpoint
        base = Checkpoint(*base_reference, trust_remote_code)
        require_checkpoint(base.name)
        module = adapters.load_adapter(_load_weights(base, options), name, revision)
        return module, base, checkpoint if has_file(name, "tokenizer_config.json", revision=revision) else base


def _load_weights(checkpoint: Checkpoint, options: LocalModelOptions) -> PreTrainedModel:
    name, _, trust_remote_code = checkpoint
    with _translate_load_errors(checkpoint):
        config = transformers.AutoConfig.from_pretrained(name, **checkpoint.hub_options)
        auto_class, _ = _get_model_classes(name, config)
        require_backend(name, config)

        def count_parameters() -> int:
            with torch.device("meta"):
                meta_module = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
            return int(meta_module.num_parameters())

        # The default attention function omits the soft cap on attention scores.
        has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention_options = {"attn_implementation": "eager"} if has_softcap else {}
        # By default, transformers fetches kernels from the hub, and those are remote code too.
        kernel_options = {} if trust_remote_code else {"use_kernels": False}
        module, loading_info = auto_class.from_pretrained(
            name,
            use_safetensors=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **resolve_placement(options.device, options.dtype, count_parameters)._asdict(),
            **attention_options,
            **kernel_options,
            **checkpoint.hub_options,
        )
    # transformers skips this file if it is damaged, and with it the end-of-sequence ids.
    require_intact_files(checkpoint.directory, ("generation_config.json",))
    if missing_keys := sorted({*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}):
        raise InputError(
            f"{name} lacks {len(missing_keys)} of its tensors, such as {missing_keys[0]}. Save the whole model again."
        )
    if any(parameter.is_meta for parameter in module.parameters()):  # These were offloaded to the host or the disk.
        raise InputError(f"{name} does not fit on these GPUs. Use more of them, or set `device='cpu'`.")
    return cast("PreTrainedModel", module)


def _resolve_tokenizer(tokenizer: TokenizerInput | None, source: Checkpoint) -> PreTrainedTokenizerBase:
    """Return `tokenizer`, loaded if it is a name, or by default the tokenizer of `source`."""
    if isinstance(tokenizer, str | Path):
        tokenizer, source = None, source._replace(name=str(tokenizer), revision=None)
    if tokenizer is None:
        if not source.name:
            raise InputError("This model has no name to find a tokenizer by. Set `tokenizer` in load_model.")
        with _translate_load_errors(source, "the tokenizer"):
            tokenizer = _load_tokenizer(source)
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError(f"`tokenizer` must be a transformers tokenizer or its name, got {type(tokenizer).__name__}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids) or not tokenizer("a", add_special_tokens=False).input_ids:
        raise InputError(
            f"{source.name} has no tokenizer files. Save its tokenizer there with tokenizer.save_pretrained()."
        )
    return tokenizer


def _load_tokenizer(source: Checkpoint) -> PreTrainedTokenizerBase:
    tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(source.name, **source.hub_options)
    if not tokenizer.chat_template:  # Some multimodal checkpoints keep it in a file that only their processor reads.
        path = cached_file(
            source.name, "chat_template.json", revision=source.revision, _raise_exceptions_for_missing_entries=False
        )
        tokenizer.chat_template = json.loads(Path(path).read_bytes())["chat_template"] if path else None
    return tokenizer


def _get_model_classes(name: str, config: PreTrainedConfig) -> tuple[type[_BaseAutoModelClass], type[HuggingFaceModel]]:
    """Return the transformers class that loads the model, and the class that answers its requests."""
    model_type = config.model_type
    if config.is_encoder_decoder and model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForSeq2SeqLM, Seq2SeqModel
    if architectures.is_masked(config):
        return transformers.AutoModelForMaskedLM, MaskedModel
    if not config.is_encoder_decoder:
        has_remote_class = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_remote_class:
            return transformers.AutoModelForCausalLM, CausalModel
        if model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
            return transformers.AutoModelForImageTextToText, CausalModel
    raise InputError(f"{name} ({model_type}) is not a language model. Use one such as openai-community/gpt2.")


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Disable the warnings and the progress bars of transformers inside the block."""
    verbosity, has_progress_bar = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if has_progress_bar:
            transformers_logging.enable_progress_bar()


@contextmanager
def _translate_load_errors(checkpoint: Checkpoint, component: str = "the model") -> Iterator[None]:
    try:
        with silence_transformers():
            yield
    except EvenhandError:
        raise
    except Exception as error:  # The loaders raise every type for a bad file, and `tokenizers` a bare Exception.
        require_intact_files(checkpoint.directory, _FILE_PATTERNS)
        message = " ".join(str(error).split())
        if "trust_remote_code" in message:
            reason = "it needs its own Python code. Read that code, then set `trust_remote_code=True` to run it"
        elif isinstance(error, ImportError):
            reason = message.rstrip(".")
        elif isinstance(error, torch.OutOfMemoryError):
            reason = "the device is out of memory. Set `dtype='bfloat16'`, or another `device`"
        elif isinstance(error, OSError) and "model.safetensors" in message:
            reason = "it has no safetensors weights, and pickles are never loaded. Save it with save_pretrained()"
        else:
            reason = f"{get_first_line(error).rstrip(' .:')}. Check the hub id or the files, and your access to them"
        raise InputError(f"Cannot load {component} from {checkpoint.name}: {reason}.") from error
