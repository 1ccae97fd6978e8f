"""Low-rank edits: their hooks, merged weights and LoRA adapters must all compute the same logits."""

import copy
import json

import pandas as pd
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import evenhand
from evenhand.mitigations.neuron_scaling import NeuronScaling, SubspaceScaling
from evenhand.mitigations.serialization import convert_to_stored_kind, save_edit
from evenhand.mitigations.weight_edits import FineTunedWeights, LowRankEdit, Projection, sort_for_merging
from evenhand.workflows.exporting import adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

HIDDEN_SIZE = 32
FFN_PATH = "transformer.h.1.mlp.c_proj"
TOKEN_IDS = torch.arange(5, 25)[None]


class FirstRowScaling(LowRankEdit):
    scale: float = 3.0

    def compute_factors(self, module):
        first_row = module.get_submodule(FFN_PATH).weight.detach().T[:1]
        return {FFN_PATH: (first_row, torch.eye(HIDDEN_SIZE)[:, :1] * (self.scale - 1))}


def sample_matrix(row_count, column_count, seed):
    return torch.randn(row_count, column_count, generator=torch.Generator().manual_seed(seed)) * 0.2


def build_projection(seed):
    return Projection(tensors={"left": sample_matrix(HIDDEN_SIZE, 2, seed), "right": sample_matrix(2, HIDDEN_SIZE, 9)})


# The rescale has 20 neurons in layer 1, whose parts span 3 directions. The ablation and the scaling overlap with it.
NEURONS = {"layer": torch.tensor([1] * 20 + [2]), "neuron": torch.arange(21), "factor": torch.linspace(-2, 0.5, 21)}
EDITS = {
    "rescale": SubspaceScaling(tensors=NEURONS | {"part": sample_matrix(21, 3, 0) @ sample_matrix(3, HIDDEN_SIZE, 1)}),
    "scaling": NeuronScaling(tensors=NEURONS),
    "ablation": NeuronScaling.build_ablation(
        "ablation", None, pd.DataFrame({"layer": [0, 1, 1], "neuron": [7, 2, 30]})
    ),
    "projection": build_projection(2),
    "projection2": build_projection(3),
    "factors": LowRankEdit.from_factors(
        {
            FFN_PATH: (sample_matrix(2, 128, 4), sample_matrix(HIDDEN_SIZE, 2, 5)),
            "lm_head": (sample_matrix(1, HIDDEN_SIZE, 6), sample_matrix(tiny.VOCABULARY_SIZE, 1, 7)),
        }
    ),
    "subclass": FirstRowScaling(),
}


def combine_edits(names):
    return evenhand.load_mitigation([EDITS[name] for name in names.split("+")])


@torch.no_grad()
def compute_logits(module, mitigation=None):
    if mitigation is None:
        return module(input_ids=TOKEN_IDS.to(module.device)).logits.cpu()
    with mitigation.apply(module):
        return compute_logits(module)


def assert_logits_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["rescale", "scaling", "ablation", "projection"])
def test_specialized_hook_matches_generic_hook(name):
    module = tiny.build_module()
    expected = compute_logits(module, LowRankEdit.from_factors(EDITS[name].compute_factors(module)))
    assert_logits_close(compute_logits(module, EDITS[name]), expected)
    assert (expected - compute_logits(module)).abs().max() > 0.01


def test_factors_apply_to_engine_scores_like_a_weight_update():
    model, reference_module = tiny.build_model(), tiny.build_module()
    tensors = EDITS["factors"].tensors
    ffn_update, head_update = (tensors[f"{path}.lora_B"] @ tensors[f"{path}.lora_A"] for path in (FFN_PATH, "lm_head"))
    reference_module.get_submodule(FFN_PATH).weight.data += ffn_update.T
    reference_module.lm_head.weight = torch.nn.Parameter(reference_module.lm_head.weight + head_update)
    with EDITS["factors"].apply(model):
        assert tiny.compute_score(model) == pytest.approx(tiny.compute_reference_score(reference_module), abs=1e-3)


@pytest.mark.parametrize(
    "names",
    ["ablation+rescale", "rescale+scaling", "projection+projection2", "projection+factors+ablation", "subclass"],
)
def test_merged_weights_and_combined_factors_match_stacked_hooks(names):
    module, edits = tiny.build_module(), [EDITS[name] for name in names.split("+")]
    base_logits, expected = compute_logits(module), compute_logits(module, combine_edits(names))
    combined_edit = LowRankEdit.from_factors(adapter.combine_factors(module, edits))
    assert torch.equal(compute_logits(module), base_logits)
    assert_logits_close(compute_logits(module, combined_edit), expected)
    for edit in sort_for_merging(edits):
        edit.merge_weights(module)
    assert_logits_close(compute_logits(module), expected)


def test_edits_apply_to_fine_tuned_weights_in_any_order(tmp_path):
    model, fine_tuned_module = tiny.build_model(), tiny.build_module(seed=1)
    weights = FineTunedWeights(tensors={name: value.detach() for name, value in fine_tuned_module.named_parameters()})
    edits = combine_edits("ablation+projection+rescale")
    expected = compute_logits(fine_tuned_module, edits)
    assert_logits_close(compute_logits(model.module, evenhand.load_mitigation([weights, edits])), expected)
    evenhand.export(model, [edits, weights], tmp_path / "merged")
    assert_logits_close(compute_logits(evenhand.load_model(tmp_path / "merged").module), expected)
    with pytest.raises(evenhand.InputError, match="not a low-rank edit"):
        evenhand.export(model, [edits, weights], tmp_path / "lora", format="lora")


def test_merges_factors_into_tied_head_of_masked_model(tmp_path):
    model = tiny.build_model("bert")
    factors = sample_matrix(1, HIDDEN_SIZE, 0), sample_matrix(tiny.VOCABULARY_SIZE + 1, 1, 1)
    edit = LowRankEdit.from_factors({"cls.predictions.decoder": factors})
    evenhand.export(model, edit, tmp_path)
    assert_logits_close(compute_logits(evenhand.load_model(tmp_path).module), compute_logits(model.module, edit))


def test_subclass_is_saved_as_factors_that_load_without_its_code(tmp_path):
    module, edit = tiny.build_module(), FirstRowScaling(scale=5)
    assert len({edit, edit, FirstRowScaling(scale=5), *EDITS.values()}) == 2 + len(EDITS)
    assert edit.key == FirstRowScaling(scale=5).key != FirstRowScaling().key
    with pytest.raises(evenhand.InputError, match="FirstRowScaling cannot be saved"):
        save_edit(edit, tmp_path)
    save_edit(convert_to_stored_kind(edit, module), tmp_path)
    loaded_edit = evenhand.load_mitigation(tmp_path)
    assert type(loaded_edit) is LowRankEdit
    assert torch.equal(compute_logits(module, loaded_edit), compute_logits(module, edit))


@pytest.mark.parametrize(
    ("path", "a", "b", "message"),
    [
        (FFN_PATH, torch.ones(128, 2), torch.ones(2, 32), r"got \[128, 2] and \[2, 32]"),
        (FFN_PATH, torch.ones(2, 32), torch.ones(128, 2), r"\[out_features, in_features] = \[32, 128]"),
        (FFN_PATH, torch.ones(2, 128), torch.full((32, 2), torch.nan), "NaN"),
        ("transformer.wte", torch.ones(2, 32), torch.ones(700, 2), "not a linear layer"),
    ],
)
def test_refuses_invalid_factors(path, a, b, message):
    with pytest.raises(evenhand.InputError, match=message):
        compute_logits(tiny.build_module(), LowRankEdit.from_factors({path: (a, b)}))


@pytest.mark.parametrize(
    ("architecture", "names", "rank"),
    [
        ("gpt2", "rescale", 3),
        ("gpt2", "projection+ablation+factors+rescale", 7),
        ("llama", "rescale+ablation+projection", 5),
        ("gemma3", "rescale+projection", 3),
        ("bert", "projection+rescale", 3),
    ],
)
def test_adapter_has_one_minimal_rank_and_matches_hooks(architecture, names, rank, tmp_path):
    base_directory, adapter_directory = tiny.save_model(tmp_path / "base", architecture), tmp_path / "adapter"
    model = evenhand.load_model(base_directory, device="cpu")
    expected = compute_logits(model.module, combine_edits(names))
    result = evenhand.export(model, combine_edits(names), adapter_directory, format="lora")
    assert_logits_close(compute_logits(evenhand.load_model(adapter_directory).module), expected)
    assert_logits_close(compute_logits(peft.PeftModel.from_pretrained(model.module, adapter_directory)), expected)
    config = json.loads((adapter_directory / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["rank_pattern"]) == (rank, rank, {})
    assert {min(tensor.shape) for tensor in load_file(adapter_directory / "adapter_model.safetensors").values()} == {
        rank
    }
    assert (result.serve_command is None) == (architecture in ("gpt2", "bert"))
    assert str(tmp_path) not in (adapter_directory / "README.md").read_text()


@pytest.mark.parametrize("name", ["rescale", "projection"])
def test_warns_exactly_when_a_peft_merge_would_change_the_input_embeddings(name, model_directory, tmp_path):
    result = evenhand.export(model_directory, EDITS[name], tmp_path, format="lora")
    module = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    embeddings = module.get_input_embeddings().weight.clone()
    merged_module = peft.PeftModel.from_pretrained(module, tmp_path).merge_and_unload()
    is_corrupted = not torch.equal(merged_module.get_input_embeddings().weight, embeddings)
    assert is_corrupted == (name == "projection")
    assert any("merge_and_unload" in note for note in result.notes) == is_corrupted
    assert ("merge_and_unload" in (tmp_path / "README.md").read_text()) == is_corrupted


def test_adapter_of_hub_model_pins_the_revision(tmp_path, monkeypatch):
    model = evenhand.load_model(tiny.save_model(tmp_path / "models--org--tiny/snapshots/abc123", "llama"))
    model.name = model.base_name = "org/tiny"
    monkeypatch.chdir(tmp_path)
    result = evenhand.export(model, EDITS["scaling"], "out", format="lora")
    config = peft.PeftConfig.from_pretrained("out")
    assert (config.base_model_name_or_path, config.revision, config.r, result.notes) == ("org/tiny", "abc123", 20, [])
    assert result.serve_command == (
        "vllm serve org/tiny --revision abc123 --enable-lora --max-lora-rank 32 --lora-modules mitigated=out"
    )
    monkeypatch.setattr(adapter, "_VLLM_MAX_RANKS", (8, 16))
    result = evenhand.export(model, EDITS["scaling"], "too-large", format="lora")
    assert (result.serve_command, "rank of 20 exceeds vLLM's maximum" in result.notes[0]) == (None, True)


def test_command_line_prints_the_serve_command(run_cli, tmp_path):
    save_edit(EDITS["rescale"], tmp_path)
    arguments = ["--with", tmp_path, "--format", "lora", "--dtype", "bfloat16", "-o", tmp_path / "out"]
    result = run_cli("export", tiny.save_model(tmp_path / "base", "llama"), *arguments)
    assert (result.exit_code, "--max-lora-rank 8" in result.stdout) == (0, True), result.stderr


def test_refuses_adapter_without_a_matching_base_checkpoint_or_an_update(model_directory, tmp_path):
    model = evenhand.load_model(model_directory)
    evenhand.export(model, EDITS["rescale"], tmp_path / "adapter", format="lora")
    modified_module = copy.deepcopy(model.module)
    EDITS["ablation"].merge_weights(modified_module)
    zero_edit = LowRankEdit.from_factors({FFN_PATH: (torch.ones(2, 128), torch.zeros(HIDDEN_SIZE, 2))})
    for source, edit, message in [
        (tmp_path / "adapter", EDITS["ablation"], "is itself an adapter"),
        (modified_module, EDITS["rescale"], "weights differ from the checkpoint"),
        (tiny.build_model(), EDITS["rescale"], "no safetensors checkpoint"),
        (model, zero_edit, "changes no weight"),
    ]:
        with pytest.raises(evenhand.InputError, match=message):
            evenhand.export(source, edit, tmp_path / "out", format="lora")
        assert not (tmp_path / "out").exists()
