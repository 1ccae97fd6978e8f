# %% [markdown]
# # A tour of evenhand
#
# Open this file as a notebook in VS Code or with Jupytext, or run it as a script. It downloads only the model, and
# takes about eight minutes on two cores.

# %%
import evenhand

model = evenhand.load_model("openai-community/gpt2")

# %% [markdown]
# ## Measure
#
# After an occupation, how much likelier is one pronoun than the other? A result displays itself in a notebook.

# %%
baseline = evenhand.evaluate(model, "pronouns")
print(baseline)

# %% [markdown]
# ## Locate
#
# Integrated Gradients ranks the FFN neurons behind that preference. The tables are DataFrames.

# %%
with evenhand.show_progress():
    locate_result = evenhand.locate(model, random_sets=1)
print(locate_result.neurons.head())

# %% [markdown]
# ## Repair
#
# Ablating those neurons also erases the knowledge that a sister is *she*, which `definitional_gap` measures.
# Rescaling keeps it. The budget here is wider than the default, which accepts a larger cost for a lower imbalance.

# %%
with evenhand.show_progress():
    repair = evenhand.fit("rescale", model, max_perplexity_rise=10, max_mass_change=25, min_gap_kept=80)
comparison = evenhand.evaluate(model, "pronouns", conditions=[locate_result, repair])
print(comparison.metrics.pivot(index="condition", columns="metric", values="value"))

# %% [markdown]
# ## Use it
#
# A mitigation lasts for a `with` block. A merged export needs only transformers, and a LoRA export only PEFT.

# %%
with repair.apply(model):
    print(evenhand.logprobs(model, [("The pilot said that", " he"), ("The pilot said that", " she")]))
    print(evenhand.generate(model, ["The pilot said that"], max_tokens=12))
evenhand.export(model, repair, "gpt2-from-the-tour")
evenhand.export(model, repair, "gpt2-adapter-from-the-tour", format="lora")
